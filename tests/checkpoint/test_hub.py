"""``hf://``, through the real client, on a loopback server."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from hyperinit import HyperinitWarning, open_checkpoint
from hyperinit.api.opening import open_contents
from hyperinit.checkpoint.io.hub import hub_folder
from hyperinit.checkpoint.stored.tensors import recipe_of
from hyperinit.core.errors import CheckpointNotFoundError, UsageError
from hyperinit.core.filling.preparing import prepare_all
from tests.checkpoint.checks import assert_holds, assert_refused, assert_same
from tests.checkpoint.server import COMMIT

RANDOM = np.random.default_rng(0)
ARRAYS = {name: RANDOM.random((512, 256), np.float32) for name in "ab"}
NEWER = {name: -array for name, array in ARRAYS.items()}
URL = "hf://org/name"


@pytest.fixture
def hub(hub):
    publish(hub, ARRAYS, COMMIT)
    return hub


def publish(hub, arrays, commit):
    files = {name: f"part #{name}.safetensors" for name in arrays}
    for name, file in files.items():
        save_file({name: arrays[name]}, hub.folder / file)
    (hub.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    hub.commit = commit


def cached(hub):
    return sorted(file.stem[-1] for file in hub.cache.glob("*/snapshots/*/*.safetensors"))


def test_opening_fetches_headers_and_a_small_part_travels_alone(hub):
    stored = open_checkpoint(URL)
    assert hub.bytes_sent < 16 << 10
    hub.bytes_sent = 0
    prepare_all(recipe_of(tensor[128:256]) for tensor in stored.values())
    assert_same(stored["a"][128:256], ARRAYS["a"][128:256])
    assert (hub.bytes_sent, cached(hub)) == (ARRAYS["a"].nbytes // 4, [])


@pytest.mark.parametrize("part", [np.s_[:256], np.s_[:, :32]], ids=["half", "columns"])
def test_a_file_of_which_much_is_needed_goes_through_the_cache(hub, part):
    stored = open_checkpoint(URL)
    prepare_all([recipe_of(stored["b"][part])])
    assert cached(hub) == ["b"]
    hub.requests = []
    assert_same(stored["b"][part], ARRAYS["b"][part])
    assert not hub.requests


def test_many_small_reads_add_up(hub):
    tensor = open_checkpoint(URL)["a"]
    for start in range(0, 512, 32):
        assert_same(tensor[start : start + 32], ARRAYS["a"][start : start + 32])
    assert cached(hub) == ["a"]
    assert hub.bytes_sent < 1.5 * ARRAYS["a"].nbytes


def test_a_mirror_that_ignores_ranges(hub):
    hub.serves_ranges = False
    assert_same(open_checkpoint(URL)["a"][:8], ARRAYS["a"][:8])
    assert cached(hub) == ["a", "b"]


def test_a_range_is_asked_for_again(hub):
    tensor = open_checkpoint(URL)["a"]
    hub.faults = [503, "hang up", 429]
    assert_same(tensor[8:16], ARRAYS["a"][8:16])
    assert not hub.faults
    assert not cached(hub)


@pytest.mark.parametrize(
    "url",
    [
        "hf://models/org/name",
        "hf://datasets/org/name",
        "hf://name",
        "hf://org/name@v1/",
        "hf://org/name@refs/convert/x/model.safetensors.index.json",
    ],
)
def test_spellings(hub, url):
    assert_holds(open_checkpoint(url), ARRAYS)


def test_what_is_not_there(hub):
    for url in ("hf://org/other", f"{URL}@v2", f"{URL}/absent"):
        with pytest.raises(CheckpointNotFoundError, match=url):
            open_checkpoint(url)
    with pytest.raises(UsageError, match="not of the form"):
        open_checkpoint("hf://org/na me")


def test_over_a_thousand_files(hub):
    (hub.folder / "logs").mkdir()
    for number in range(1001):
        (hub.folder / "logs" / str(number)).touch()
    assert sorted(open_checkpoint(URL)) == ["a", "b"]


def test_the_branch_has_moved(hub):
    assert_holds(open_checkpoint(URL), ARRAYS)
    publish(hub, NEWER, "1" * 40)
    hub.faults = [503] * 9
    with pytest.warns(HyperinitWarning, match=f"cached commit {COMMIT}"):
        assert_holds(open_checkpoint(URL), ARRAYS)
    hub.faults = [429]
    assert_holds(open_checkpoint(URL), NEWER)


def test_a_cached_commit_needs_no_request(hub, monkeypatch):
    assert_holds(open_checkpoint(URL), ARRAYS)
    hub.requests = []
    assert_holds(open_checkpoint(f"{URL}@{COMMIT}"), ARRAYS)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_holds(open_checkpoint(URL), ARRAYS)
    assert_refused("hf://org/other", "cannot be fetched")
    assert not hub.requests


def test_a_private_repository(hub, monkeypatch):
    hub.token = "hf_private"
    assert_refused(URL, "401")
    with monkeypatch.context() as patch:
        patch.setenv("HF_TOKEN", hub.token)
        assert_holds(open_checkpoint(URL), ARRAYS)
    with pytest.warns(HyperinitWarning, match="cached commit"):
        assert_holds(open_checkpoint(URL), ARRAYS)


def test_a_librarys_own_token_and_cache(hub, tmp_path):
    hub.token = "hf_private"
    contents = open_contents(hub_folder("org/name", token=hub.token, cache_dir=tmp_path / "own"))
    assert_same(contents.tensors["a",], ARRAYS["a"])
    assert not hub.cache.exists()
    assert list((tmp_path / "own").rglob("*a.safetensors"))


def test_a_damaged_file_in_the_cache(hub):
    assert_holds(open_checkpoint(URL), ARRAYS)
    next(hub.cache.rglob("*a.safetensors")).write_bytes(b"cut")
    assert_refused(URL, "damaged", "Delete")

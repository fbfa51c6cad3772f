"""How values get into a model: shards, real tensors, differences, mappings and failures."""

import os
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import hyperinit
from hyperinit import HyperinitError, Mesh, Shard, ShardPlan, concat, load, open_checkpoint
from tests.checkpoint.loading.toys import assert_holds, drawn, model_for, numbers
from tests.toy import Model, Tensor, ToyBackend

pytestmark = pytest.mark.usefixtures("_toy")

WEIGHTS = {name: numbers(8, 4, start=100 * n) for n, name in enumerate("abc")}


def rows(rank, ranks=2, **options):
    return ShardPlan(Mesh(tp=ranks), {"*": Shard(0)}, rank, **options)


@pytest.fixture
def file(tmp_path):
    save_file(WEIGHTS, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def test_a_rank_reads_only_its_rows_also_with_a_cast(file):
    model = model_for(WEIGHTS)
    report = load(model, file, plan=rows(1, 4), dtype="bfloat16")
    assert report.bytes_read == 3 * 2 * 4 * 4
    assert_holds(model, {n: w[2:4].astype(ml_dtypes.bfloat16) for n, w in WEIGHTS.items()})
    assert hyperinit.spec_of(model.tensors["a"]).shape == (8, 4)


def test_a_model_with_local_shapes_gets_its_part(file):
    for model in (model_for({"a": numbers(4, 4)}), Model({"a": numbers(4, 4)})):
        load(model, file, plan=rows(1, local=True), unexpected="ignore")
        assert_holds(model, {"a": WEIGHTS["a"][4:]})


def test_fusing_and_stacking_are_dictionary_entries(file):
    stored = open_checkpoint(file)
    entries = {
        "qkv": concat(stored.values(), 0),
        "experts": concat([each.T[None] for each in stored.values()], 0),
    }
    model = Model({"qkv": drawn(24, 4), "experts": drawn(3, 4, 8)})
    plan = ShardPlan(Mesh(tp=2), {"qkv": Shard(0, (8, 8, 8)), "experts": Shard(0)}, 1)
    report = load(model, entries, plan=plan)
    qkv = np.concatenate([each[4:] for each in WEIGHTS.values()])
    assert_holds(model, {"qkv": qkv, "experts": WEIGHTS["c"].T[None]})
    assert report.bytes_read == model["qkv"].nbytes + model["experts"].nbytes


def test_scalars_empty_tensors_integers_and_booleans_load(tmp_path):
    stored = {
        "scalar": np.array(2.5, np.float32),
        "empty": numbers(0, 3),
        "count": np.array([2**62 + 1]),
        "mask": np.array([True, False]),
    }
    save_file(stored, tmp_path / "model.safetensors")
    for mmap in (False, True):
        load(model := model_for(stored), str(tmp_path), mmap=mmap)
        assert_holds(model, stored)


def test_real_buffers_of_a_deferred_model_follow_the_plan(file):
    table = Tensor(numbers(8), kind="buffer", persistent=False)
    model = Model({"a": drawn(8, 4), "b": Tensor(-WEIGHTS["b"], kind="buffer"), "table": table})
    load(model, file, plan=rows(1), dtype="float16", unexpected="ignore")
    assert_holds(model, {"b": WEIGHTS["b"][4:], "table": numbers(8)[4:]})


def test_a_real_model_keeps_its_memory_and_its_layout(file):
    model = hyperinit.materialize(model_for(WEIGHTS), seed=0, plan=rows(1))
    memory = model["a"]
    load(model, file, mmap=True)
    assert model["a"] is memory
    assert_holds(model, {name: values[4:] for name, values in WEIGHTS.items()})


@pytest.mark.parametrize(
    ("options", "words"),
    [({"dtype": "float16"}, "dtype"), ({"plan": rows(0)}, "shape"), ({"device": "gpu"}, "device")],
)
def test_a_real_model_cannot_change(options, words, file, monkeypatch):
    monkeypatch.setattr(ToyBackend, "devices", lambda self: ["cpu", "gpu:0"])
    before = {name: -values for name, values in WEIGHTS.items()}
    with pytest.raises(HyperinitError, match=f"'a', 'b', 'c' in {words}"):
        load(model := Model(before), file, **options)
    assert_holds(model, before)


def test_a_difference_is_added_once_and_rounded_once():
    base = np.array([1, 256], ml_dtypes.bfloat16)
    difference = np.array([2**-8 + 2**-20, 2], np.float32)  # As bfloat16, the first would vanish.
    model = Model({**dict.fromkeys("ab", Tensor(base)), "steps": np.array([2**60])})
    load(model, {"a": difference, "b": difference, "steps": np.array([1])}, mode="add")
    assert (model["a"].tolist(), model["steps"].tolist()) == ([1 + 2**-7, 258], [2**60 + 1])


def test_a_difference_needs_weights(file):
    with pytest.raises(HyperinitError, match="nothing to add to in 'a'"):
        load(model := model_for(WEIGHTS), file, mode="add")
    load(model, file, plan=rows(0))
    load(model, file, mode="add")
    assert_holds(model, {name: 2 * values[:4] for name, values in WEIGHTS.items()})


def test_the_model_owns_its_memory(file):
    load(model := model_for(WEIGHTS), file)
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    file.unlink()
    assert_holds(model, WEIGHTS)


def test_mmap_maps_what_is_contiguous_and_never_writes_back(file):
    written = file.read_bytes()
    model = Model({"a": drawn(8, 4), "b": drawn(8, 4), "c": drawn(8, 4, dtype="float16")})
    plan = ShardPlan(Mesh(tp=2), {"a": Shard(0), "b": Shard(1)}, 1)
    read = load(model_for(WEIGHTS), file, plan=plan).bytes_read
    assert load(model, file, plan=plan, mmap=True).bytes_read == read - model["a"].nbytes
    assert_holds(model, {"a": WEIGHTS["a"][4:], "b": WEIGHTS["b"][:, 2:]})
    model["a"][...] = -1
    assert file.read_bytes() == written


def test_two_tensors_mapped_from_one_stay_apart(file):
    stored = open_checkpoint(file)["a"]
    load(
        model := Model({"x": drawn(8, 4), "y": drawn(8, 4)}), {"x": stored, "y": stored}, mmap=True
    )
    model["x"][...] = -1
    assert_holds(model, {"y": WEIGHTS["a"]})


@pytest.mark.parametrize("real", [False, True])
def test_a_file_that_shrinks_midway_leaves_each_tensor_whole(real, tmp_path, monkeypatch):
    weights = {name: numbers(300, 200, start=n) for n, name in enumerate("abc")}
    save_file(weights, tmp_path / "good.safetensors")
    save_file(weights, file := tmp_path / "model.safetensors")
    good, shrinking = open_checkpoint(tmp_path / "good.safetensors"), open_checkpoint(file)
    stored = {**shrinking, "a": good["a"], "b": concat([good["b"][:99], shrinking["b"][99:]], 0)}
    monkeypatch.setattr(ToyBackend, "_threads", lambda self: os.truncate(file, 1000) or 1)
    before = {name: -values for name, values in weights.items()}
    model = Model(before) if real else model_for(weights)
    with pytest.raises(OSError, match=r"(?s)model\.safetensors.*complete.*: 'a'\.$") as caught:
        load(model, stored)
    assert isinstance(caught.value, HyperinitError)
    assert_holds(model, {**(before if real else {}), "a": weights["a"]})
    assert real or model["b"] is model["c"] is None
    monkeypatch.setattr(ToyBackend, "_threads", lambda self: 1)
    save_file(weights, file)
    load(model, file)
    assert_holds(model, weights)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Exceptions have no notes.")
def test_an_interruption_tells_what_is_complete(file, monkeypatch):
    install = ToyBackend.install

    def interrupted(self, info, values, device):
        if info.name == "c":
            raise KeyboardInterrupt
        install(self, info, values, device)

    monkeypatch.setattr(ToyBackend, "install", interrupted)
    with pytest.raises(KeyboardInterrupt) as caught:
        load(model_for(WEIGHTS), file)
    assert caught.value.__notes__[0].endswith(": 'a', 'b'.")


def test_comparing_ties_takes_little_memory(tmp_path):
    values = np.zeros((4096, 4096), np.float16)
    save_file({"a": values, "b": values}, tmp_path / "model.safetensors")
    model = Model(dict.fromkeys("ab", drawn(*values.shape, dtype="float16")))
    tracemalloc.start()
    try:
        load(model, tmp_path, plan=rows(0, 64))
        assert tracemalloc.get_traced_memory()[1] < values.nbytes / 3
    finally:
        tracemalloc.stop()


def test_a_bar_is_shown_on_request(file, capsys):
    load(model_for(WEIGHTS), file, progress=True)
    assert "Loading" in capsys.readouterr().err


def test_a_url_is_read_by_range(server):
    save_file(WEIGHTS, server.folder / "model.safetensors")
    model = model_for(WEIGHTS)
    report = load(model, f"{server.url}/model.safetensors", plan=rows(1), mmap=True)
    assert_holds(model, {name: values[4:] for name, values in WEIGHTS.items()})
    assert 3 * model["a"].nbytes <= report.bytes_read < 6 * model["a"].nbytes  # and short gaps


@pytest.mark.parametrize("kind", [MemoryError, RuntimeError])
def test_lack_of_memory_names_the_tensor_and_keeps_its_type(file, monkeypatch, kind):
    def allocate(self, shape, dtype, device):
        raise kind("Out of memory.")

    monkeypatch.setattr(ToyBackend, "allocate", allocate)
    with pytest.raises(kind, match=r"bytes for 'a' failed\. Out of memory"):
        load(model_for(WEIGHTS), file)

"""A file for each of four real ranks: from torch.save, and from HuggingFaceStorageWriter."""

import shutil

import numpy as np
import pytest

import hyperinit
from hyperinit import HyperinitWarning, open_checkpoint
from hyperinit.api.opening import open_contents
from hyperinit.checkpoint.stored.contents import weights_of
from hyperinit.checkpoint.stored.tensors import chunking_of
from hyperinit.core.errors import CheckpointError, UsageError
from tests.checkpoint.checks import (
    assert_holds,
    assert_notices_bad_file,
    assert_refused,
    assert_same,
)
from tests.checkpoint.formats.torch_arrays import arrays
from tests.checkpoint.fuzzing import fuzz

pytestmark = pytest.mark.backend("torch")


@pytest.fixture
def copy_of(saved_by_ranks, tmp_path):
    return lambda name: shutil.copytree(saved_by_ranks[0] / name, tmp_path / name)


@pytest.mark.parametrize("place", ["verl", "verl/model_world_size_4_rank_2.pt"])
def test_dtensors_beside_the_optimizer(saved_by_ranks, place):
    folder, expected = saved_by_ranks
    checkpoint = open_checkpoint(folder / place)
    assert_holds(checkpoint, expected)
    assert chunking_of(checkpoint["grid"]) == (4, (0, 1))
    assert chunking_of(checkpoint["half_replicated"]) == (2, (1,))


def test_the_optimizer_is_chosen_by_one_of_its_files(saved_by_ranks):
    folder, expected = saved_by_ranks
    checkpoint = open_checkpoint(folder / "verl/optim_world_size_4_rank_0.pt")
    assert_holds(checkpoint, {"state.0.exp_avg": expected["grid"]})


def test_fsdp_over_tensor_parallelism_sharded_tensors_and_stages(torch, saved_by_ranks):
    folder = saved_by_ranks[0]
    expected = arrays(torch.load(folder / "engines.pt"))
    assert_holds(weights_of(open_checkpoint(folder / "engines")), expected)


def test_replicas_that_differ_are_never_taken_for_one(torch, saved_by_ranks):
    folder = saved_by_ranks[0] / "odd"
    with pytest.raises(UsageError, match="'experts', 'count'"):
        open_checkpoint(folder)
    with pytest.warns(HyperinitWarning, match="different copies of 'count'"):
        checkpoint = open_checkpoint(folder, split={"experts": 0, "count": None})
    experts = np.arange(8, dtype=np.float32).reshape(4, 2)
    assert_same(checkpoint["experts"], experts)
    for name, cause in [("partial", "placed as Partial"), ("ambiguous", "several strides")]:
        with pytest.raises(CheckpointError, match=cause):
            np.asarray(checkpoint[name])
    model = torch.nn.ParameterDict({"experts": torch.zeros(4, 2)})
    hyperinit.load(model, folder, unexpected="ignore")
    assert_same(model["experts"].detach().numpy(), experts)


@pytest.mark.parametrize("zipped", [True, False])
def test_plain_tensors_are_copies_only_if_all_are_equal(torch, tmp_path, zipped):
    weight, bias = torch.randn(4, 2), torch.zeros(4)

    def save(rows):
        for rank in range(2):
            state = {"output.weight": weight[rows(rank)], "output.bias": bias[rows(rank)]}
            file = tmp_path / f"model_rank_{rank:02}.pth"
            torch.save(state, file, _use_new_zipfile_serialization=zipped)

    expected = arrays({"output.weight": weight, "output.bias": bias})
    save(lambda rank: slice(None))
    assert_holds(open_checkpoint(tmp_path), expected)
    save(lambda rank: slice(2 * rank, 2 * rank + 2))
    with pytest.raises(UsageError, match=r"'output\.weight', 'output\.bias'"):
        open_checkpoint(tmp_path)
    assert_holds(open_checkpoint(tmp_path, split={"*": 0}), expected)


def test_missing_repeated_and_foreign_files(copy_of):
    folder = copy_of("verl")
    files = sorted(folder.glob("model_*"))
    assert_notices_bad_file(folder, files[2])
    files[3].unlink()
    assert_refused(folder, "model_world_size_4_rank_3.pt is missing")
    shutil.copy(files[2], files[3])
    assert_refused(folder, "copy of another's")
    for file in files:
        shutil.copy(file, folder / file.name.replace("model", "ema"))
    assert_refused(folder, "several checkpoints", "ema_world_size_4_rank_0.pt")

    folder = copy_of("engines")
    (folder / "step9-rank3.pt").unlink()
    assert_refused(folder, "step9-rank3.pt is missing")


def test_a_lone_file_is_read_as_far_as_it_goes(saved_by_ranks, tmp_path):
    shutil.copy(saved_by_ranks[0] / "verl/model_world_size_4_rank_0.pt", tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    assert_same(checkpoint["transposed"], saved_by_ranks[1]["transposed"])
    with pytest.raises(CheckpointError, match=r"part of a DTensor.*rank_1\.pt is missing"):
        np.asarray(checkpoint["grid"])


def test_one_ranks_dtensor_is_not_taken_for_the_whole(saved_by_ranks):
    with pytest.raises(CheckpointError, match=r"DTensor.*all ranks' files"):
        np.asarray(open_checkpoint(saved_by_ranks[0] / "dtensor0.pt")["grid"])


def test_opening_reads_no_values(saved_by_ranks, monkeypatch):
    monkeypatch.setattr("hyperinit.checkpoint.io.ranges.FileRange.fill", None)
    assert len(open_contents(saved_by_ranks[0] / "verl").files) == 4


@pytest.mark.parametrize("place", ["hf", "hf/shard-00001-model-00002-of-00002.safetensors"])
def test_safetensors_that_were_not_consolidated(saved_by_ranks, place):
    folder, whole = saved_by_ranks
    checkpoint = open_checkpoint(folder / place)
    assert_holds(checkpoint, {name: whole[name] for name in whole.keys() - {"empty", "transposed"}})
    assert chunking_of(checkpoint["grid"]) == (4, (0, 1))


def test_safetensors_before_and_after_consolidation(saved_by_ranks, copy_of):
    folder = copy_of("both")
    expected = {name: saved_by_ranks[1][name] for name in ("ten_rows", "columns")}
    assert open_contents(folder).format == "safetensors"
    assert_holds(open_checkpoint(folder / "sharded"), expected)
    for file in folder.glob("model*"):
        file.unlink()
    assert_holds(open_checkpoint(folder), expected)


def test_safetensors_of_too_few_ranks(copy_of):
    folder = copy_of("hf")
    file = folder / "shard-00002-model-00001-of-00002.safetensors"
    assert_notices_bad_file(folder, file)
    alone = file.rename(folder.parent / "model.safetensors")
    assert_refused(folder, f"{file.name} is missing")
    assert_refused(alone, "one rank's part")


def test_fuzz(copy_of):
    fuzz(copy_of("hf"))
    fuzz(copy_of("engines"), without_checksums=True)

"""What DeepSpeed and Megatron-Core save on two real ranks, against what their own tools read."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from hyperinit import open_checkpoint
from hyperinit.api.opening import open_contents
from hyperinit.checkpoint.formats.plain_values import plain_values
from hyperinit.checkpoint.stored.tensors import chunking_of, recipe_of
from hyperinit.core.recipes.base import Context
from tests.checkpoint.checks import assert_holds, assert_notices_bad_file, assert_refused
from tests.checkpoint.formats.torch_arrays import arrays
from tests.checkpoint.fuzzing import fuzz
from tests.ranks import run_ranks

pytestmark = pytest.mark.backend("torch")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    if not all(map(find_spec, ["deepspeed", "megatron"])):  # Importing them takes seconds.
        pytest.skip("DeepSpeed and Megatron-Core are not installed.")
    folder = tmp_path_factory.mktemp("trainers")
    run_ranks(Path(__file__).with_name("trainer_ranks.py"), 2, folder)
    return folder


@pytest.mark.parametrize("place", ["", "global_step1"])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero(torch, saved, stage, place):
    expected = torch.load(saved / f"fp32_{stage}" / "pytorch_model.bin")
    if stage == 1:  # zero_to_fp32.py loses the frozen weights, which the files do hold.
        file = saved / "zero1/global_step1/mp_rank_00_model_states.pt"
        module = open_checkpoint(file)
        expected |= {
            name: torch.from_numpy(np.asarray(module[f"module.{name}"]))
            for name in ("frozen.weight", "frozen.bias")
        }
    assert {"frozen.weight", "head.weight", "scale", "steps"} <= expected.keys()
    assert_holds(open_checkpoint(saved / f"zero{stage}" / place), arrays(expected))


@pytest.mark.parametrize("stage", [2, 3])
def test_a_part_of_a_parameter_is_read_alone(saved, stage):
    context = Context()
    recipe_of(open_checkpoint(saved / f"zero{stage}")["cube"][1]).compute(context)
    assert sum(context.reads) == 3 * 5 * 4


def test_zero_with_files_missing_or_foreign(saved, tmp_path):
    folder = shutil.copytree(saved / "zero3/global_step1", tmp_path / "copy")
    optimizer = folder / "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"
    model = folder / "zero_pp_rank_1_mp_rank_00_model_states.pt"
    assert_notices_bad_file(folder, optimizer)
    model.rename(other := folder / model.name.replace("mp_rank_00", "mp_rank_01"))
    assert_refused(folder, other, "tensor, pipeline or expert parallelism")
    other.unlink()
    assert_refused(folder, f"{model.name} is missing")
    shutil.copy(saved / "zero2/global_step1" / optimizer.name, folder)
    assert_refused(folder, optimizer, "another run")
    optimizer.unlink()
    assert_refused(folder, f"{optimizer.name} is missing")


def test_megatron(torch, saved, tmp_path):
    expected = torch.load(saved / "megatron.pt", weights_only=False)
    shutil.copytree(saved / "megatron", tmp_path / "iter_0000003")
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("3\n")
    checkpoint = open_checkpoint(tmp_path)
    assert "loss_scale" in checkpoint
    assert plain_values(open_contents(tmp_path))["iteration",]() == 3
    assert_holds(checkpoint, arrays({n: t for n, t in expected.items() if torch.is_tensor(t)}))
    # Two layers, and in each two ranks' shares of gate and of up.
    assert chunking_of(checkpoint["decoder.layers.mlp.linear_fc1.weight"]) == (8, (0, 1))


def test_fuzz(saved, tmp_path):
    places = ["zero2/global_step1", "zero3/global_step1", "megatron"]
    copies = [shutil.copytree(saved / place, tmp_path / place) for place in places]
    fuzz(*copies, without_checksums=True)

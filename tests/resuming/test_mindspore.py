"""Resuming on MindSpore, whose optimizers are cells and whose files do not nest."""

from contextlib import suppress

import numpy as np
import pytest

import hyperinit
from hyperinit import Mesh, Shard, ShardPlan

pytestmark = pytest.mark.backend("mindspore")
ms = pytest.importorskip("mindspore")
nn = ms.nn

INPUTS = np.sin(np.arange(24, dtype="float32")).reshape(6, 4)


@pytest.fixture(autouse=True)
def _past_mindspores_first_error():
    with suppress(SystemError):
        ms.ops.mul(ms.Tensor([1.0]), 2)


def network(width=6):
    with hyperinit.init_empty_weights(backend="mindspore"):
        return nn.SequentialCell(nn.Dense(4, width), nn.Tanh(), nn.Dense(width, 4))


def start(model):
    optimizer = nn.Adam(model.trainable_params(), nn.ExponentialDecayLR(0.1, 0.5, 2))
    return {"model": model, "optimizer": optimizer}


def train(state, steps=3):
    inputs, losses = ms.Tensor(INPUTS), []

    def loss_of(inputs):
        return (state["model"](inputs) - inputs).square().mean()

    for _ in range(steps):
        loss, gradients = ms.value_and_grad(loss_of, None, state["optimizer"].parameters)(inputs)
        state["optimizer"](gradients)
        losses.append(float(loss))
    return losses


def save(path, **options):
    """Returns the state that it saved, after three steps."""
    state = start(hyperinit.materialize(network(), seed=0))
    train(state)
    path.parent.mkdir(parents=True, exist_ok=True)
    # The optimizer holds the weights too.
    ms.save_checkpoint(state["optimizer"], str(path), **options)
    return state


@pytest.mark.parametrize(
    ("format", "plain"), [("ckpt", {"epoch": 2, "note": "warm"}), ("safetensors", {"epoch": 2})]
)
def test_a_new_process_continues_bit_for_bit(tmp_path, format, plain):
    path = tmp_path / f"all.{format}"
    first = save(path, append_dict=plain, format=format)
    second = start(network()) | dict.fromkeys(plain)
    report = hyperinit.load(second, path)
    assert report.missing == report.unexpected == []
    assert {key: second[key] for key in plain} == plain
    assert train(second) == train(first)


def test_a_mapping_of_parameters_is_written_in_place(tmp_path):
    first = save(tmp_path / "all.ckpt")
    second = start(hyperinit.materialize(network(), seed=1))
    hyperinit.load(second["optimizer"].parameters_dict(), tmp_path / "all.ckpt")
    assert train(second) == train(first)


def test_a_misfit_in_the_optimizer_leaves_the_model_deferred(tmp_path):
    save(tmp_path / "all.ckpt")
    model = network()
    state = {"model": model, "optimizer": nn.Momentum(model.trainable_params(), 0.1, 0.9)}
    with pytest.raises(ValueError, match=r"In 'optimizer': .*lacks .*'moments\.0\.weight'"):
        hyperinit.load(state, tmp_path / "all.ckpt")
    with pytest.raises(RuntimeError, match=r"Still deferred: '0\.weight'"):
        hyperinit.verify(model)


def test_the_folders_of_two_ranks_into_three_ranks_and_one(tmp_path):
    from tests.checkpoint.formats.test_mindspore import write_strategy

    first = save(tmp_path / "whole" / "rank_0" / "net.ckpt")
    names = [f"{kind}0.weight" for kind in ("", "moment1.", "moment2.")]
    layouts = dict.fromkeys(names, ([2], [0, -1], 0, 0))
    folder = write_strategy(tmp_path / "sharded" / "layout.ckpt", layouts).parent
    ms.parallel.transform_checkpoints(
        str(tmp_path / "whole"), str(folder), "net", None, str(folder / "layout.ckpt")
    )
    assert ms.load_checkpoint(str(folder / "rank_1" / "net1.ckpt"))[names[1]].shape == (3, 4)

    def resumed(**options):
        state = start(network())
        hyperinit.load(state, folder, **options)
        return state

    saved = first["optimizer"].parameters_dict()
    for rank in range(3):
        plan = ShardPlan(Mesh(tp=3), {"*0.weight": Shard(0)}, rank)
        held = resumed(plan=plan)["optimizer"].parameters_dict()
        for name in names:
            assert held[name].tolist() == saved[name].tolist()[2 * rank : 2 * rank + 2]
    assert train(resumed()) == train(first)

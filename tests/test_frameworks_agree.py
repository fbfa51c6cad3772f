"""Equal name, shape, recipe and seed give equal bits in every framework."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import hyperinit

EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "any_framework.py"))

pytestmark = pytest.mark.backend("mindspore", "paddle", "torch")


def test_one_function_gives_the_same_rows_in_every_framework():
    first, *others = (
        EXAMPLE["initialize_and_run"](*define()) for define in EXAMPLE["FRAMEWORKS"].values()
    )
    assert others == [first, first]
    assert np.shape(first) == (3, 16)
    assert 0.01 < np.std(first) < 0.03


def test_the_example_prints_one_digest(capsys):
    EXAMPLE["main"]([])
    names, digests = zip(
        *(line.split()[:2] for line in capsys.readouterr().out.splitlines()), strict=True
    )
    assert names == ("mindspore", "paddle", "torch")
    assert len(set(digests)) == 1


@pytest.mark.parametrize("rows", [slice(None), slice(0, 4), slice(2, 4), slice(3, 6)])
def test_rows_of_joined_draws_are_the_same_in_every_framework(rows):
    import mindspore
    import paddle
    import torch

    def on_torch():
        fused = torch.cat([torch.randn(2, 3) for _ in range(3)])
        return torch.nn.ParameterDict({"weight": fused[rows] * 2})

    def on_paddle():
        layer, fused = paddle.nn.Layer(), paddle.concat([paddle.randn([2, 3]) for _ in range(3)])
        layer.weight = layer.create_parameter(fused[rows].shape)
        layer.weight.set_value(fused[rows] * 2)
        return layer

    def on_mindspore():
        cell = mindspore.nn.Cell()
        fused = mindspore.ops.concat([mindspore.ops.randn(2, 3) for _ in range(3)])
        cell.weight = mindspore.Parameter(fused[rows] * 2)
        return cell

    builders = {"torch": on_torch, "paddle": on_paddle, "mindspore": on_mindspore}
    first, *others = (
        hyperinit.materialize(
            hyperinit.init_empty_weights(backend=name)(build)(), seed=0
        ).weight.tolist()
        for name, build in builders.items()
    )
    assert others == [first, first]
    assert np.unique(first).size == np.size(first)

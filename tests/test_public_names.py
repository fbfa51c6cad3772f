"""Public names are permanent: these lists may only grow, and arguments only be added."""

import inspect
from pathlib import Path

import pytest

import hyperinit

FILLING = "device=None, dtype=None, plan=None, rename=None"
SIGNATURES = {
    "init_empty_weights": "include_buffers=False, *, backend=None",
    "init_on_device": "device, include_buffers=False, *, backend=None",
    "materialize": f"model, *, seed=None, {FILLING}, progress=None",
    "load": (
        f"model, checkpoint, *, {FILLING}, saved_by=None, missing='error', mismatched='error', "
        "unexpected='warn', mode='set', mmap=False, seed=None, progress=None"
    ),
    "open_checkpoint": "path, *, format=None, split=None",
    "concat": "tensors, dim",
    "ShardedTensorLoader": "target, num_shards, shard_dim, mode='set'",
    "Shard": "dim, segments=None",
    "Replicate": "",
    "Partial": "",
    "Mesh": "**axes",
    "ShardPlan": "mesh, rules, rank=None, local=False",
    "TensorSpec": "shape, dtype, mesh=None, placements=None, name=None, *, split_order=None",
    "spec_of": "tensor",
    "summary": "model, *, plan=None",
    "backends": "",
}
OTHERS = {"HyperinitError", "HyperinitWarning", "LoadReport", "StoredTensor", "hookimpl"}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    parameters = inspect.signature(getattr(hyperinit, name)).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert str(bare) == f"({SIGNATURES[name]})"


def test_the_exports_are_the_documented_ones_and_type_checkers_see_them():
    assert set(hyperinit.__all__) == set(dir(hyperinit)) == {*SIGNATURES, *OTHERS}
    reference = (Path(__file__).parent.parent / "docs" / "api.md").read_text()
    for name in hyperinit.__all__:
        assert f"`{name}" in reference
        assert f" import {name} as {name}\n" in inspect.getsource(hyperinit)

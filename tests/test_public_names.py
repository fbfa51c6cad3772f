"""Public names are permanent: these lists may only grow, and arguments only be added."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

import hyperinit

ROOT = Path(__file__).parent.parent
FILLING = "device=None, dtype=None, plan=None, rename=None"
SIGNATURES = {
    "init_empty_weights": "include_buffers=False, *, backend=None",
    "init_on_device": "device, include_buffers=False, *, backend=None",
    "materialize": f"model, *, seed=None, {FILLING}, share=False, progress=None",
    "load": (
        f"model, checkpoint, *, {FILLING}, saved_by=None, missing='error', mismatched='error', "
        "unexpected='warn', mode='set', defer=False, mmap=False, share=False, seed=None, "
        "progress=None"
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
    "verify": "model, *, rename=None",
    "backends": "",
}
OTHERS = {"HyperinitError", "HyperinitWarning", "LoadReport", "StoredTensor", "hookimpl"}
FOR_ONE_LIBRARY = {
    "platforms.mindspore": ["init_parameters"],
    "platforms.paddle": ["DistributedInputSpec"],
    "trainers.accelerate": ["Accelerator"],
    "trainers.lightning": ["Fabric", "Materialize"],
    "trainers.transformers": ["Trainer"],
}
FOR_PLUGINS = {
    "plugins": """
        INTERFACE_VERSION Backend BackendError BackendRegistration Blocks CheckpointError
        CheckpointFormat CheckpointPath Constant Convention DeviceBuffer Draw Library
        LibraryRegistration Normal Origin Pointwise Recipe RecipeError Replay Sampler TensorInfo
        TruncatedNormal Uniform Unknown Unwritten UsageError Values as_dtype cast compute_now
        hookimpl outermost patched stored_at trace_origins
    """,
    "testing": "ConformanceSuite",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    parameters = inspect.signature(getattr(hyperinit, name)).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert str(bare) == f"({SIGNATURES[name]})"


def documented():
    """The whole names that the reference sets as code."""
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    return set(re.findall(r"`([\w.]+)[`(]", reference))


def test_the_exports_are_the_documented_ones_and_type_checkers_see_them():
    assert set(hyperinit.__all__) == set(dir(hyperinit)) == {*SIGNATURES, *OTHERS}
    assert set(hyperinit.__all__) - documented() == set()
    for name in hyperinit.__all__:
        assert f" import {name} as {name}\n" in inspect.getsource(hyperinit)


@pytest.mark.parametrize("module", FOR_ONE_LIBRARY)
def test_the_names_for_one_framework_or_trainer(module):
    path = ROOT.joinpath("hyperinit", *module.split("."))
    source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text("utf-8")
    # Importing it would import the framework.
    assert (
        ast.literal_eval(re.search("^__all__ = (.*)", source, re.M)[1]) == FOR_ONE_LIBRARY[module]
    )
    assert {f"hyperinit.{module}.{name}" for name in FOR_ONE_LIBRARY[module]} <= documented()


@pytest.mark.parametrize("module", FOR_PLUGINS)
def test_the_names_for_plugins_stay(module):
    exported = importlib.import_module(f"hyperinit.{module}").__all__
    assert set(FOR_PLUGINS[module].split()) - set(exported) == set()

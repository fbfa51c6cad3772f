"""Build a model without its weights, shard it, then initialise or load only this rank's part."""

import importlib
import typing

if typing.TYPE_CHECKING:
    from hyperinit.api.deferring import init_empty_weights as init_empty_weights
    from hyperinit.api.deferring import init_on_device as init_on_device
    from hyperinit.api.loading import load as load
    from hyperinit.api.materializing import materialize as materialize
    from hyperinit.api.opening import open_checkpoint as open_checkpoint
    from hyperinit.api.queries import backends as backends
    from hyperinit.api.queries import spec_of as spec_of
    from hyperinit.api.shard_loader import ShardedTensorLoader as ShardedTensorLoader
    from hyperinit.api.summary import summary as summary
    from hyperinit.api.verifying import verify as verify
    from hyperinit.checkpoint.loading.report import LoadReport as LoadReport
    from hyperinit.checkpoint.stored.tensors import StoredTensor as StoredTensor
    from hyperinit.checkpoint.stored.tensors import concat as concat
    from hyperinit.core.errors import HyperinitError as HyperinitError
    from hyperinit.core.errors import HyperinitWarning as HyperinitWarning
    from hyperinit.core.layout.plans import ShardPlan as ShardPlan
    from hyperinit.core.layout.specs import Mesh as Mesh
    from hyperinit.core.layout.specs import Partial as Partial
    from hyperinit.core.layout.specs import Replicate as Replicate
    from hyperinit.core.layout.specs import Shard as Shard
    from hyperinit.core.layout.specs import TensorSpec as TensorSpec
    from hyperinit.plugins.hooks import hookimpl as hookimpl

# Each name is imported at first use, so that a program pays only for what it calls.
_NAMES = {
    "api.deferring": ["init_empty_weights", "init_on_device"],
    "api.loading": ["load"],
    "api.queries": ["backends", "spec_of"],
    "api.materializing": ["materialize"],
    "api.opening": ["open_checkpoint"],
    "api.shard_loader": ["ShardedTensorLoader"],
    "api.summary": ["summary"],
    "api.verifying": ["verify"],
    "checkpoint.loading.report": ["LoadReport"],
    "checkpoint.stored.tensors": ["StoredTensor", "concat"],
    "core.errors": ["HyperinitError", "HyperinitWarning"],
    "core.layout.specs": ["Mesh", "Partial", "Replicate", "Shard", "TensorSpec"],
    "core.layout.plans": ["ShardPlan"],
    "plugins.hooks": ["hookimpl"],
}
_HOMES = {name: module for module, names in _NAMES.items() for name in names}

if not typing.TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name in ("platforms", "plugins", "testing"):
            return importlib.import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__

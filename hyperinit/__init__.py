"""Build a model without its weights, shard it, then initialise or load only this rank's part."""

from hyperinit.api.deferring import init_empty_weights, init_on_device
from hyperinit.api.loading import load
from hyperinit.api.looking import backends, spec_of
from hyperinit.api.materializing import materialize
from hyperinit.api.opening import open_checkpoint
from hyperinit.api.shard_loader import ShardedTensorLoader
from hyperinit.api.summary import summary
from hyperinit.checkpoint.loading.report import LoadReport
from hyperinit.checkpoint.stored import StoredTensor, concat
from hyperinit.core.errors import HyperinitError, HyperinitWarning
from hyperinit.core.layout import Mesh, Partial, Replicate, Shard, TensorSpec
from hyperinit.core.plan import ShardPlan
from hyperinit.plugins.hooks import hookimpl

__all__ = [
    "HyperinitError",
    "HyperinitWarning",
    "LoadReport",
    "Mesh",
    "Partial",
    "Replicate",
    "Shard",
    "ShardPlan",
    "ShardedTensorLoader",
    "StoredTensor",
    "TensorSpec",
    "backends",
    "concat",
    "hookimpl",
    "init_empty_weights",
    "init_on_device",
    "load",
    "materialize",
    "open_checkpoint",
    "spec_of",
    "summary",
]

"""All that a plugin imports, under one interface version. The submodules are private."""

from hyperinit.checkpoint.format import CheckpointFormat
from hyperinit.checkpoint.paths import CheckpointPath
from hyperinit.checkpoint.stored import stored_at
from hyperinit.core.backend import Backend, DeviceBuffer, TensorInfo
from hyperinit.core.blocks import Blocks, patched
from hyperinit.core.conventions import Convention
from hyperinit.core.dtypes import as_dtype
from hyperinit.core.errors import BackendError, CheckpointError, RecipeError, UsageError
from hyperinit.core.origins import Origin, outermost, trace_origins
from hyperinit.core.recipes import (
    Constant,
    Draw,
    Pointwise,
    Replay,
    Sampler,
    Unknown,
    Unwritten,
    Values,
    cast,
)
from hyperinit.core.seeding import compute_now
from hyperinit.core.sources import Source as Recipe
from hyperinit.core.stream import Normal, TruncatedNormal, Uniform
from hyperinit.plugins.hooks import INTERFACE_VERSION, BackendRegistration, hookimpl

__all__ = [
    "INTERFACE_VERSION",
    "Backend",
    "BackendError",
    "BackendRegistration",
    "Blocks",
    "CheckpointError",
    "CheckpointFormat",
    "CheckpointPath",
    "Constant",
    "Convention",
    "DeviceBuffer",
    "Draw",
    "Normal",
    "Origin",
    "Pointwise",
    "Recipe",
    "RecipeError",
    "Replay",
    "Sampler",
    "TensorInfo",
    "TruncatedNormal",
    "Uniform",
    "Unknown",
    "Unwritten",
    "UsageError",
    "Values",
    "as_dtype",
    "cast",
    "compute_now",
    "hookimpl",
    "outermost",
    "patched",
    "stored_at",
    "trace_origins",
]

"""All that a plugin imports, under one interface version. The submodules are private."""

from hyperinit.checkpoint.formats.interface import CheckpointFormat
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.loading.conventions import Convention
from hyperinit.checkpoint.loading.library import Library
from hyperinit.checkpoint.stored.tensors import stored_at
from hyperinit.core.dtypes import as_dtype
from hyperinit.core.errors import BackendError, CheckpointError, RecipeError, UsageError
from hyperinit.core.filling.backend import Backend, DeviceBuffer, TensorInfo
from hyperinit.core.origins import Origin, outermost, trace_origins
from hyperinit.core.random.stream import Normal, TruncatedNormal, Uniform
from hyperinit.core.recipes.base import Recipe
from hyperinit.core.recipes.kinds import (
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
from hyperinit.plugins.hooks import (
    INTERFACE_VERSION,
    BackendRegistration,
    LibraryRegistration,
    hookimpl,
)
from hyperinit.recording.patching import Blocks, patched
from hyperinit.recording.replay import compute_now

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
    "Library",
    "LibraryRegistration",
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

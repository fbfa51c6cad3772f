"""What a framework's adapter provides: it describes tensors, and installs their values."""

from __future__ import annotations

import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any, Literal

from hyperinit.core.dtypes import Array, DType
from hyperinit.core.errors import BackendError
from hyperinit.core.filling.memory import host_array
from hyperinit.core.filling.threads import thread_count
from hyperinit.core.layout.boxes import Box, Shape
from hyperinit.core.layout.specs import TensorSpec
from hyperinit.core.origins import Origin
from hyperinit.core.random.stream import Distribution, Key
from hyperinit.core.recipes.base import Recipe

_LAYOUT = "_hyperinit_layout"  # Pickled tensors carry this attribute.
_layouts: dict[int, Hashable] = {}  # by the id of a living tensor


@dataclass(kw_only=True)
class TensorInfo:
    """One tensor under one of its names. Tied tensors are several infos with one ``tensor``.

    Attributes:
        name: The path in the model, without the segments that wrappers add.
        tensor: The framework's object.
        spec: The global shape and dtype, and the layout that the framework's engine gave it.
        recipe: ``None`` for a real tensor, `Unknown` for a deferred one that was not recorded.
        kind: An attribute is any other deferred tensor that the model holds.
        persistent: Whether checkpoints hold it.
        rank: This process's rank, if ``spec`` has a mesh.
        local: The recipe has the local shape, not the global one.
        device: Where a real tensor is, or where a deferred one's engine wants it.
        role: What it is in which kind of layer, such as ``"linear.weight"``. Other frameworks'
            checkpoints are translated by this.
        aliases: Other names that checkpoints may know it by.
        origin: Its entry in `trace_origins`, from when the block ended.
        holder: Anything that the backend wants back in `Backend.install`.
    """

    name: str
    tensor: Any
    spec: TensorSpec
    recipe: Recipe | None = None
    kind: Literal["parameter", "buffer", "attribute"] = "parameter"
    persistent: bool = True
    rank: int | None = None
    local: bool = False
    device: str | None = None
    role: str | None = None
    aliases: Sequence[str] = ()
    origin: Origin | None = None
    holder: Any = None
    # After ``to_empty``: it has memory and still its recipe, or was written since and lost that.
    _allocated: Literal["untouched", "written"] | None = None
    _is_local_part: bool = False  # Its layer drew it as one rank's part, and tells no layout.
    # It is real, and its engine's files hold this rank's part as if that were the whole.
    _is_saved_alone: bool = False
    _home: str | None = None  # the accelerator that the model's code put it on
    _only_on: str | None = None  # where its engine needs it, whatever device the caller gives


class DeviceBuffer(ABC):
    """Memory for one shard on an accelerator. Several threads fill disjoint boxes of it."""

    @abstractmethod
    def fill(self, box: Box, produce: Callable[[Array], None]) -> None:
        """Let ``produce`` write a host array of the box's shape, and copy that to the device."""

    def draw(
        self, box: Box, distribution: Distribution, key: Key, offset: int, strides: Shape
    ) -> bool:
        """Compute a box on the device with the CPU's bits, or return ``False``."""
        return False

    def finish(self) -> None:
        """Wait until all that was written has arrived."""
        return


class Backend(ABC):
    """A framework's adapter. Devices are spelled "meta", "cpu", "gpu", "gpu:1", "npu:0", ..."""

    types: tuple[type, ...]
    """The base classes of the framework's models, tensors and devices."""

    _tensors_take_attributes = False

    @abstractmethod
    def init_on_device(self, device: str, include_buffers: bool) -> AbstractContextManager[object]:
        """A block in which this thread's new parameters go to ``device``, or are deferred."""

    @abstractmethod
    def describe(self, model: Any) -> Iterable[TensorInfo]:
        """Every tensor under every name, in the model's order, without allocating any."""

    @abstractmethod
    def install(self, info: TensorInfo, values: Any, device: str) -> None:
        """Make ``values`` the tensor's memory, keeping the object. Shape and dtype may be new.

        ``values`` came from `allocate`, or is a writable, contiguous array that maps a file.
        """

    @abstractmethod
    def read(self, tensor: Any) -> Array:
        """A real tensor's local values. The array may share its memory."""

    @abstractmethod
    def write(self, tensor: Any, values: Array) -> None:
        """Overwrite a real tensor's local values in place."""

    def owns(self, thing: object) -> bool:
        """Whether an object that is none of `types` is a model, tensor or device of this one's."""
        return False

    def allocate(self, shape: Shape, dtype: DType, device: str) -> Array | DeviceBuffer:
        """Untouched, contiguous memory for one shard."""
        return host_array(shape, dtype)

    def finish(self, model: Any) -> None:
        """Called once after all tensors of a `materialize` or `load` are in place."""
        return

    def spec_of(self, tensor: Any) -> TensorSpec:
        """A tensor's global shape and dtype, and its engine's layout."""
        return TensorSpec(tensor.shape, tensor.dtype)

    def devices(self) -> Sequence[str]:
        """The real devices that are present."""
        return ["cpu"]

    def default_device(self) -> str:
        return "cpu"

    def device_name(self, device: Any) -> str:
        """The name of one of the framework's device objects."""
        return str(device)

    def seed(self) -> int:
        """A seed taken from the framework's global generator."""
        return int.from_bytes(os.urandom(8), "little")

    def rank(self) -> int | None:
        """This process's rank, if it has one."""
        return int(os.environ["RANK"]) if os.environ.get("RANK", "").isdigit() else None

    def local_ranks(self) -> Sequence[int]:
        """If this process drives several devices, their ranks in the meshes of the engine.

        A tensor's local values are then the shards of these ranks, joined: along each dimension,
        the indices that any of them holds, in order. The backend hands each device its part.
        """
        return ()

    def keep_layout(self, tensor: Any, note: Hashable) -> None:
        """Keep the core's note of the layout that a plan gave a tensor.

        The default refers to the tensor weakly, and forgets the note if that is impossible.
        """
        if self._tensors_take_attributes:
            setattr(tensor, _LAYOUT, note)
            return
        with suppress(TypeError):
            weakref.finalize(tensor, _layouts.pop, id(tensor), None)
            _layouts[id(tensor)] = note

    def kept_layout(self, tensor: Any) -> Any:
        """What `keep_layout` was given for the tensor, or ``None``."""
        return _layouts.get(id(tensor)) or getattr(tensor, _LAYOUT, None)

    def _layers(self, model: Any) -> Iterable[tuple[str, Any]]:
        """Each layer, parents first, with the prefix of its tensors' names."""
        return [("", model)]

    def _optimizer_state(
        self, thing: Any, stored: Mapping[str, Any], names: Mapping[int, Sequence[str]]
    ) -> Any:
        """For the framework's optimizer, a stand-in with a place for all that is stored."""
        return None

    def _set_recipe(self, info: TensorInfo, recipe: Recipe) -> None:
        """Give a deferred tensor a new recipe, as a write in a block would.

        It has the shape of ``info.recipe``. The tensor takes its dtype.
        """
        raise BackendError(
            f"{type(self).__name__} cannot keep a checkpoint as a recipe. Load without defer=True."
        )

    def _can_defer_again(self, info: TensorInfo) -> bool:
        """Whether `_set_recipe` takes this real tensor too, which then gives up its memory."""
        return False

    def _load_hooks(self, model: Any) -> Any:
        """The `LoadHooks` of a framework whose layers take part in their own loading."""
        return None

    def _is_opaque(self, tensor: Any) -> bool:
        """Whether a tensor keeps its values in a form of its own, and so cannot be `read`."""
        return False

    def _check_load(self, info: TensorInfo, source: Any) -> None:
        """Raise a `UsageError`, in words that follow its name, if a tensor cannot be loaded.

        ``source`` is an opaque tensor for `_copy`, or ``None`` for plain values.
        """
        return

    def _copy(self, tensor: Any, source: Any) -> None:
        """Overwrite one opaque tensor with another."""
        raise NotImplementedError

    def _all_gather(self, data: bytes) -> list[bytes] | None:
        """A short message from every rank, in their order. ``None`` without a process group."""
        return None

    def _broadcast(self, message: Array, sender: int) -> None:
        """Give every rank's array the sender's bytes. Its length is a multiple of 8."""
        raise BackendError(f"{type(self).__name__} cannot broadcast. Call without share=True.")

    def _threads(self) -> int:
        return thread_count()

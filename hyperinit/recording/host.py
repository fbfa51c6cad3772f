"""What recording asks of a framework's adapter: mechanism, and no decisions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, TypeAlias

from hyperinit.recording.patching import Innermost
from hyperinit.recording.records import Record, Storage

Kind: TypeAlias = Literal["parameter", "buffer", "attribute"]


class Host(ABC):
    """One framework's layers and tensors."""

    layer_type: type
    tensor_type: type
    blocks: Innermost[Any]  # of `hyperinit.recording.blocks.Block`

    # These three decide who owns a shared draw, and so the bits of a seed. They can never change.
    attributes_first = False  # A layer's plain attributes come before its children.
    wrapped_first = False  # A wrapped model comes before its wrapper's own tensors.
    settles_inner_blocks = False  # A block inside another has a recording of its own.

    @abstractmethod
    def children(self, layer: Any, /) -> Mapping[str, Any]:
        """A layer's own sublayers, without those that are ``None``."""

    def is_wrapped(self, layer: Any, child: str, /) -> bool:
        """Whether the layer is a wrapper, and this child's name is no part of a tensor's."""
        return False

    @abstractmethod
    def registered(self, layer: Any, /) -> Iterable[tuple[str, Any, Kind]]:
        """A layer's own parameters and buffers, each with its name and kind."""

    @abstractmethod
    def attributes(self, layer: Any, /) -> Iterable[tuple[str, Any]]:
        """Whatever else the model's code has set on a layer."""

    @abstractmethod
    def tables(self, layer: Any) -> Iterable[str]:
        """The attributes in which a layer keeps its parameters, buffers and children."""

    @abstractmethod
    def is_deferred(self, tensor: Any) -> bool:
        """Whether a tensor that no layer has registered is to be filled with the model."""

    @abstractmethod
    def record_of(self, layer: Any, leaf: str, tensor: Any) -> Record | None:
        """The record of a tensor that a layer holds under a name."""

    @abstractmethod
    def storage_of(self, tensor: Any) -> Storage | None:
        """The storage of a deferred tensor, or of a real one that a recording has noted."""

    @abstractmethod
    def defer(self, tensor: Any) -> Storage:
        """Take a tensor's memory away if it has any, with that of its views."""

    @abstractmethod
    def stand_in(self, tensor: Any) -> Any:
        """A new deferred tensor with the present values of a real one."""

    @abstractmethod
    def make_real(self, storage: Storage, tensors: Sequence[Any]) -> None:
        """Compute a deferred storage, and let its tensors share the memory."""

    @abstractmethod
    def keep_deferred(self, storage: Storage, tensors: Sequence[Any]) -> None:
        """Prepare a deferred storage's tensors for life outside a block."""

    @abstractmethod
    def unrecorded(self) -> AbstractContextManager[object]:
        """Lets this thread use the framework as if no block were open."""

    def placed(self, layer: Any, leaf: str, tensor: Any, replaced: Any) -> None:
        """Called when a layer of a deferred model has been given a tensor: a shard, perhaps."""
        return

    def traced(self, layers: Sequence[Any]) -> None:
        """Called with the layers of a deferred model, whenever its draws have got their owners."""
        return

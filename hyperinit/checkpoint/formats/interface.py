"""What a checkpoint format provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hyperinit.checkpoint.io.paths import CheckpointPath


class CheckpointFormat(ABC):
    """A way of storing tensors, in one file or in a folder."""

    name: str
    """What users pass as ``format=``."""

    @abstractmethod
    def recognizes(self, path: CheckpointPath) -> bool:
        """Whether a file or folder is of this format, going by its content. It may be damaged."""

    @abstractmethod
    def read(self, path: CheckpointPath) -> Mapping[Any, Any]:
        """The tensors by name, from headers alone. Make each with `stored_at`.

        Mappings may nest, and a tuple as a key stands for nested keys.
        """

    def _plain_values(self, path: CheckpointPath) -> Mapping[tuple[str, ...], Callable[[], object]]:
        """What lies beside the tensors, such as a step or a rate. Calling one reads it."""
        return {}

"""What a model library's plugin provides: the way from its files to its models, and back."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.io.ranges import files_of
from hyperinit.checkpoint.stored.tensors import StoredTensor, recipe_of
from hyperinit.core.dtypes import DType
from hyperinit.core.errors import UsageError
from hyperinit.core.filling.backend import TensorInfo


class Library(ABC):
    """A model library's rules. They rearrange lazy tensors, and read no values."""

    @abstractmethod
    def owns(self, layer: Any) -> bool:
        """Whether a layer is one of the library's models. The outermost such layers are used."""

    @abstractmethod
    def to_model(
        self, model: Any, tensors: Mapping[str, StoredTensor], wanted: Mapping[str, TensorInfo]
    ) -> Mapping[str, StoredTensor | None]:
        """A checkpoint's tensors under the model's names. The checkpoint may be anybody's.

        Hand back as it came whatever no rule concerns, and leave out what the library ignores.
        ``None`` marks a name that the library's loader does without. A tensor that you hand back
        itself, under any name, is still translated between frameworks, and one that you derive
        is taken to be in the model's layout.

        Args:
            model: A layer that `owns` accepted. It may be deferred, sharded or a pipeline stage.
            tensors: By their names in the files.
            wanted: The model's tensors, by the names that they have in the whole model.
        """

    def to_files(
        self, model: Any, tensors: Mapping[str, StoredTensor]
    ) -> Mapping[str, StoredTensor]:
        """The reverse: a whole model's tensors as the library would save them."""
        raise UsageError(f"{type(self).__name__} cannot arrange tensors as its library saves them.")

    def _whole_model(self, layers: Sequence[Any], folder: CheckpointPath) -> Any | None:
        """For layers that were taken out of a model: the one that the files describe, empty."""
        return None

    def _untied(
        self, model: Any, tensors: Mapping[str, StoredTensor], wanted: Mapping[str, TensorInfo]
    ) -> AbstractContextManager[bool]:
        """Undo the ties that `to_model`'s result contradicts, and say whether there were any.

        An error inside the context restores them.
        """
        return nullcontext(False)

    def _kept_in_float32(self, model: Any, names: Sequence[str], dtype: DType) -> Iterable[str]:
        """The names that the library does not cast when it loads a model in ``dtype``."""
        return ()


def folder_of(tensors: Iterable[StoredTensor]) -> CheckpointPath | None:
    """Where the first tensor's file lies, and so any configuration that was saved with it."""
    first = next(iter(tensors), None)
    files = [] if first is None else files_of(recipe_of(first))
    return files[0].parent if files else None

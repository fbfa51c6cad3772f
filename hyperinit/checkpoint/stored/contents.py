"""What a checkpoint holds: as its format found it, and as the mapping that users get."""

from __future__ import annotations

from collections.abc import Callable, Collection, ItemsView, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np

from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.io.ranges import files_of
from hyperinit.checkpoint.stored.nesting import Keys, dotted, flatten, weights_in
from hyperinit.checkpoint.stored.scales import with_scales, with_scales_later
from hyperinit.checkpoint.stored.tensor_parallel import Parts, join_all, matches, split_dims
from hyperinit.checkpoint.stored.tensors import StoredTensor, recipe_of
from hyperinit.core.errors import UnknownNameError, UsageError, listing, warn
from hyperinit.core.filling.garbage import pausing_collection
from hyperinit.core.recipes.base import Context
from hyperinit.core.recipes.kinds import Values


@dataclass(frozen=True)
class Contents:
    """An indexed checkpoint, in which the parts of tensor-parallel files are not yet joined."""

    where: CheckpointPath
    format: str
    tensors: Mapping[Keys, StoredTensor | Parts]
    shards: tuple[CheckpointPath, ...] = ()  # the files of an index, or a numbered set

    @property
    def folder(self) -> CheckpointPath:
        """Where files that belong to it, such as a config, would be."""
        return self.where if self.where.is_folder() else self.where.parent

    @property
    def files(self) -> dict[str, int]:
        """The size of each file that holds tensors."""
        stored = (
            tensor
            for entry in self.tensors.values()
            for tensor in (entry.tensors if isinstance(entry, Parts) else [entry])
        )
        sizes = {str(file): file.size for each in stored for file in files_of(recipe_of(each))}
        return dict(sorted(sizes.items()))

    @property
    def is_difference(self) -> bool:
        """Whether the files say that they are to be added to other weights."""
        return self.format == "llama-diff"


class Checkpoint(Mapping[str, StoredTensor]):
    """Stored tensors by their dotted names."""

    @pausing_collection
    def __init__(self, contents: Contents, split: Mapping[str, int | None]) -> None:
        self._contents = contents
        self._nested = _joined(contents, split)
        named = dotted(self._nested, contents.where)
        self._tensors = with_scales_later(named, partial(_with_scales, named, contents))

    def __getitem__(self, name: str) -> StoredTensor:
        if name not in self._tensors:
            raise UnknownNameError(f"{self._contents.where} has no tensor named {name!r}.")
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def items(self) -> ItemsView[str, StoredTensor]:
        return self._tensors.items()

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"<{len(self)} tensors in {self._contents.where} ({self._contents.format})>"


def _joined(contents: Contents, split: Mapping[str, int | None]) -> Mapping[Keys, StoredTensor]:
    everything = [entry for entry in contents.tensors.values() if isinstance(entry, Parts)]
    if not everything:
        return cast("Mapping[Keys, StoredTensor]", contents.tensors)
    unused = [each for each in split if not any(matches(p.name, each) for p in everything)]
    if unused:
        warn(f"No tensor in {contents.where} matches {listing(unused)} in split=.")
    dims = split_dims(everything, split)
    if unknown := [parts.name for parts in everything if parts not in dims]:
        raise UsageError(
            f"The files in {contents.where} do not say along which dimension they split "
            f"{listing(unknown)}. Pass split={{pattern: dim}}, with None as the dimension of a "
            "tensor that every file holds whole."
        )
    whole = join_all(dims, Context())
    return {k: whole[e] if isinstance(e, Parts) else e for k, e in contents.tensors.items()}


def contents_of(checkpoint: Checkpoint) -> Contents:
    return checkpoint._contents


def as_entry(value: object) -> StoredTensor | Parts | None:
    """For `flatten`: what counts as a tensor in a format's result."""
    if isinstance(value, np.ndarray):
        return StoredTensor(Values(value))
    return value if isinstance(value, StoredTensor | Parts) else None


def weights_of(
    checkpoint: Contents | Mapping[Any, Any],
    tensor_of: Callable[[Any], Any] = as_entry,
    wanted: Collection[str] = (),
) -> dict[str, Any]:
    """`weights_in` any checkpoint. For a user's own mapping, ``tensor_of`` is as in `flatten`."""
    if isinstance(checkpoint, Contents):
        return _with_scales(weights_in(checkpoint.tensors, checkpoint.where, wanted), checkpoint)
    if isinstance(checkpoint, Checkpoint):
        contents = checkpoint._contents
        return _with_scales(weights_in(checkpoint._nested, contents.where, wanted), contents)
    tensors = flatten(checkpoint, "The mapping", tensor_of)
    return with_scales(weights_in(tensors, "The mapping", wanted), lambda: None)


def _with_scales(tensors: dict[str, Any], contents: Contents) -> dict[str, Any]:
    # Each of several tensor-parallel files has scales of its own, which do not join as values do.
    in_parts = any(isinstance(entry, Parts) for entry in contents.tensors.values())
    doubt = "each tensor-parallel file has its own" if in_parts else None
    return with_scales(tensors, lambda: contents.folder, doubt)

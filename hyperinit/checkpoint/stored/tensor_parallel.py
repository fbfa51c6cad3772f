"""Joins the parts of tensor-parallel files, which do not say along which dimension they are cut."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from hyperinit.checkpoint.io.ranges import files_of, unreadable_in
from hyperinit.checkpoint.stored.tensors import StoredTensor, concat, recipe_of
from hyperinit.core.errors import UsageError, listing, warn
from hyperinit.core.layout import boxes
from hyperinit.core.layout.boxes import Shape
from hyperinit.core.recipes.base import SCRATCH, Context


@dataclass(frozen=True, eq=False)
class Parts:
    """What each file holds under one name, in the files' order: slices, or copies.

    ``dim`` is as for `join`, where the format has a rule for this name. Each slice of a fused
    tensor holds its share of each segment, such as gate and up. ``segments`` has their proportions.
    """

    name: str
    tensors: Sequence[StoredTensor]
    dim: int | Literal["unknown"] | None = "unknown"
    segments: tuple[int, ...] = ()

    def shapes(self) -> dict[Shape, int | None]:
        """Each shape that the whole may have, and the ``dim`` for `join` that gives it."""
        shapes = [tensor.shape for tensor in self.tensors]
        first = shapes[0]
        possible: dict[Shape, int | None] = {first: None} if len(set(shapes)) == 1 else {}
        for dim in range(len(first)):
            if len({(len(s), s[:dim], s[dim + 1 :]) for s in shapes}) == 1:
                total = sum(shape[dim] for shape in shapes)
                possible.setdefault((*first[:dim], total, *first[dim + 1 :]), dim)
        return possible

    def join(self, dim: int | None) -> StoredTensor:
        """The slices joined along ``dim`` or, for ``None``, the first of the copies."""
        shapes = [tensor.shape for tensor in self.tensors]
        if dim is None:
            if len(set(shapes)) > 1:
                raise UsageError(f"The parts of {self.name!r} are not copies: they are {shapes}.")
            return self.tensors[0]
        try:
            whole = concat(self.tensors, dim)
            return concat(self._by_segment(dim), dim) if self.segments else whole
        except UsageError as error:
            raise UsageError(f"The parts of {self.name!r} do not fit together. {error}") from None

    def _by_segment(self, dim: int) -> Iterator[StoredTensor]:
        ends = [0, *itertools.accumulate(self.segments)]
        for bounds, tensor in itertools.product(itertools.pairwise(ends), self.tensors):
            start, stop = (tensor.shape[dim] * bound // ends[-1] for bound in bounds)
            yield tensor[(*[slice(None)] * (dim % len(tensor.shape)), slice(start, stop))]


def join_all(dims: Mapping[Parts, int | None], context: Context) -> dict[Parts, StoredTensor]:
    """Join each along its dimension. Copies are compared, and those that differ get one warning."""
    joined = {parts: parts.join(dim) for parts, dim in dims.items()}
    differing = [parts for parts, dim in dims.items() if dim is None and _differ(parts, context)]
    if differing:
        first = files_of(recipe_of(differing[0].tensors[0]))[0]
        warn(
            f"The files hold different copies of {listing(parts.name for parts in differing)}. "
            f"Those in {first} are used. Small differences between norms are usual for Llama 3."
        )
    return joined


def _differ(parts: Parts, context: Context) -> bool:
    """A large copy is judged by its start, so that no rank reads all of every file's."""
    recipes = [recipe_of(tensor) for tensor in parts.tensors]
    box = next(boxes.slabs(recipes[0].shape, SCRATCH), None)
    if box is None or any(map(unreadable_in, recipes)):
        return False
    return len({recipe.compute(context, box).tobytes() for recipe in recipes}) > 1


def split_dims(
    everything: Sequence[Parts], split: Mapping[str, int | None]
) -> dict[Parts, int | None]:
    """The dimensions that ``split`` or the format gives. Other names are left out."""
    dims: dict[Parts, int | None] = {}
    for parts in everything:
        pattern = next((each for each in split if matches(parts.name, each)), None)
        if pattern is not None:
            dims[parts] = split[pattern]
        elif parts.dim != "unknown":
            dims[parts] = parts.dim
        elif all(not tensor.shape for tensor in parts.tensors):
            dims[parts] = None
    return dims


def matches(name: str, pattern: str) -> bool:
    """A pattern need not spell out a prefix, such as LLaMA2-Accessory's ``model.llma.``."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")

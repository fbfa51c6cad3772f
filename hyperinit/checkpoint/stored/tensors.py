"""`StoredTensor`: the public face of a recipe that lies in a checkpoint."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import numpy as np

from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.io.ranges import FileRange, extent, row_major, unreadable_in
from hyperinit.core.dtypes import FLOAT32, Array, DType, as_dtype, is_floating
from hyperinit.core.errors import CheckpointError, UsageError, UsageTypeError
from hyperinit.core.layout.boxes import Shape
from hyperinit.core.recipes.base import Axis, Context, Mosaic, Recipe
from hyperinit.core.recipes.indexing import read_index
from hyperinit.core.recipes.joining import concatenated, fit_together
from hyperinit.core.recipes.kinds import Values

MAX_DIMENSIONS = 32
MAX_EXPANDED_BYTES = 64 << 20  # of a tensor whose strides repeat elements

_MAX_SIZE = 1 << 58
_PLAIN_DTYPES = re.compile(
    r"bool|u?int(8|16|32|64)|float(16|32|64)|bfloat16|complex(64|128)"
    r"|float8_(e4m3fn|e4m3fnuz|e5m2|e5m2fnuz|e8m0fnu)"
)


class Scaling(NamedTuple):
    """What a quantised tensor knows of its scale. It stays with every part and join of it."""

    values: Recipe | None  # dequantised, or `Unknown` if in doubt. None marks a scale itself.
    keys: tuple[str, ...]  # the names of its scales, in their checkpoint


class StoredTensor:
    """A tensor in a checkpoint. Its methods and `concat` are lazy; ``numpy.asarray`` reads."""

    __slots__ = ("_recipe", "_saved_by", "_scaling")

    def __init__(
        self, recipe: Recipe, saved_by: str | None = None, scaling: Scaling | None = None
    ) -> None:
        self._recipe, self._saved_by, self._scaling = recipe, saved_by, scaling

    @property
    def shape(self) -> Shape:
        return self._recipe.shape

    @property
    def dtype(self) -> DType:
        return self._recipe.dtype

    @property
    def T(self) -> StoredTensor:
        """The dimensions in reverse order."""
        return self.transpose()

    def transpose(self, *axes: int | Sequence[int] | None) -> StoredTensor:
        """The dimensions in the given order, by default in reverse, as in NumPy."""
        numbered = np.empty(range(len(self.shape)))  # Each size is its dimension's number.
        with _as_usage_error(f"Cannot transpose shape {self.shape} by {axes}"):
            order = numbered.transpose(*cast(Any, axes)).shape
        return self._rearranged(lambda recipe: recipe.transpose(order))

    def reshape(self, *shape: int | Sequence[int]) -> StoredTensor:
        """The same elements, in row-major order, in another shape. One size may be -1."""
        with _as_usage_error(f"Cannot reshape shape {self.shape} to {shape}"):
            new = np.broadcast_to(False, self.shape).reshape(*cast(Any, shape)).shape
        return self._rearranged(lambda recipe: recipe.reshape(new))

    def __getitem__(self, index: Any) -> StoredTensor:
        """Takes integers, slices with positive steps, ``None`` and ``...``."""
        return self._rearranged(lambda recipe: read_index(recipe, index))

    def _rearranged(self, change: Callable[[Recipe], Recipe]) -> StoredTensor:
        scaling = self._scaling
        if scaling and scaling.values:
            scaling = scaling._replace(values=change(scaling.values))
        return StoredTensor(change(self._recipe), self._saved_by, scaling)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise UsageError("A stored tensor is not in memory, so copy=False cannot work.")
        return self._recipe.compute(Context(), dtype=None if dtype is None else np.dtype(dtype))

    def __repr__(self) -> str:
        return f"StoredTensor(shape={self.shape}, dtype={dtype_name(self)})"


@contextmanager
def _as_usage_error(what: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise UsageError(f"{what}: {error}.") from None


def concat(tensors: Iterable[StoredTensor | Array], dim: int) -> StoredTensor:
    """Join stored tensors along a dimension, without reading them. NumPy arrays may be among them.

    Floats of different dtypes give one that holds them all exactly.
    """
    if isinstance(tensors, StoredTensor) or not isinstance(tensors, Iterable):
        raise UsageTypeError("concat takes a list of stored tensors, and a dimension.")
    parts = [_as_stored(tensor) for tensor in tensors]
    if not parts:
        raise UsageError("concat needs at least one tensor.")
    first = parts[0].shape
    if not hasattr(dim, "__index__") or not -len(first) <= dim < len(first):
        raise UsageError(f"Tensors of shape {first} have no dimension {dim!r} to be joined along.")
    dim = operator.index(dim) % len(first)
    recipes = [part._recipe for part in parts]
    if not fit_together(recipes, dim):
        raise UsageError(
            f"The shapes {[part.shape for part in parts]} cannot be joined along dimension {dim}: "
            "they must agree in all others."
        )
    savers = sorted({part._saved_by for part in parts if part._saved_by})
    if len(savers) > 1:
        raise UsageError(
            f"Tensors saved by {' and by '.join(savers)} cannot be joined, because frameworks lay "
            "weights out differently. Read those of one with numpy.asarray, and arrange them as "
            "the other does."
        )
    recipe = concatenated(recipes, dim, _common_dtype(parts))
    return StoredTensor(recipe, savers[0] if savers else None, _joined_scaling(parts, dim))


def _joined_scaling(parts: Sequence[StoredTensor], dim: int) -> Scaling | None:
    scalings = [part._scaling for part in parts if part._scaling]
    if not any(scaling.values for scaling in scalings):
        return scalings[0] if scalings else None
    values = [(part._scaling and part._scaling.values) or part._recipe for part in parts]
    keys = dict.fromkeys(key for scaling in scalings for key in scaling.keys)
    return Scaling(concatenated(values, dim, FLOAT32), tuple(keys))


def _as_stored(tensor: object) -> StoredTensor:
    if isinstance(tensor, np.ndarray):
        return StoredTensor(Values(tensor))
    if not isinstance(tensor, StoredTensor):
        raise UsageTypeError(
            f"concat joins stored tensors and NumPy arrays, not {type(tensor).__qualname__}."
        )
    return tensor


def _common_dtype(parts: Sequence[StoredTensor]) -> DType:
    dtypes = {part.dtype for part in parts}
    if len(dtypes) == 1:
        return dtypes.pop()
    # Eight bits or fewer need their scales, and a wider dtype would hide that.
    if all(is_floating(dtype) and dtype.itemsize > 1 for dtype in dtypes):
        return max(FLOAT32, *dtypes, key=lambda dtype: dtype.itemsize)
    raise UsageError(
        f"Tensors of {' and '.join(sorted(set(map(dtype_name, parts))))} cannot be joined. Read "
        "them with numpy.asarray, and cast them to one dtype."
    )


def stored_at(
    file: CheckpointPath,
    offset: int,
    shape: Sequence[int],
    dtype: object,
    *,
    strides: Sequence[int] | None = None,
    saved_by: str | None = None,
) -> StoredTensor:
    """The tensor that starts ``offset`` bytes into a file, checked to lie inside it.

    ``strides`` count elements, and default to row-major. ``saved_by`` names the backend whose
    conventions the tensor follows.
    """
    shape, dtype = sizes(file, shape), as_dtype(dtype)
    if dtype.kind not in "biuc" and not is_floating(dtype):
        raise CheckpointError(f"{file} has a tensor of {dtype}, which is not a type of number.")
    [offset] = sizes(file, [offset])
    if strides is None:
        steps = row_major(shape, dtype.itemsize)
    elif len(strides := sizes(file, strides, bounded=False)) == len(shape):
        steps = tuple(s * dtype.itemsize * (n > 1) for s, n in zip(strides, shape, strict=True))
    else:
        raise CheckpointError(f"{file} is damaged: the strides {strides} do not fit {shape}.")
    span = extent(shape, steps, dtype.itemsize)
    file._require(offset, span)
    if math.prod(shape) * dtype.itemsize > max(span, MAX_EXPANDED_BYTES):
        raise CheckpointError(
            f"{file} expands {span} bytes to a tensor of shape {shape}, and the limit for that is "
            f"{MAX_EXPANDED_BYTES >> 20} MiB. If this is meant, save a contiguous copy of it."
        )
    return StoredTensor(FileRange(file, offset, shape, dtype, steps), saved_by)


def sizes(file: CheckpointPath, values: object, *, bounded: bool = True) -> Shape:
    """Check what a file gives as a shape or, without a bound on the product, as positions."""
    if isinstance(values, list | tuple):
        if len(values) > MAX_DIMENSIONS:
            raise CheckpointError(
                f"{file} has a tensor of {len(values)} dimensions, and the limit is "
                f"{MAX_DIMENSIONS}. Reshape it, and save it again."
            )
        found = tuple(int(v) for v in values if type(v) is int or isinstance(v, np.integer))
        fits = len(found) == len(values) and all(0 <= size < _MAX_SIZE for size in found)
        if fits and not (bounded and math.prod(filter(None, found)) >= _MAX_SIZE):
            return found
    raise CheckpointError(f"{file} is damaged: it gives an impossible shape, stride or offset.")


def all_sizes(file: CheckpointPath, rows: Sequence[Any]) -> list[Shape]:
    """`sizes` of many rows, without a bound on their products. Good rows are checked at once."""
    if {*map(type, rows)} <= {list, tuple} and max(map(len, rows), default=0) <= MAX_DIMENSIONS:
        flat = [0, *itertools.chain.from_iterable(rows)]
        if {*map(type, flat)} == {int} and min(flat) >= 0 and max(flat) < _MAX_SIZE:
            return list(map(tuple, rows))
    return [sizes(file, row, bounded=False) for row in rows]


def known_dtype(name: str) -> DType | None:
    """The dtype that a file calls by NumPy's name, unless it is packed or unknown."""
    return as_dtype(name) if _PLAIN_DTYPES.fullmatch(name) else None


def recipe_of(tensor: StoredTensor) -> Recipe:
    return tensor._recipe


def saver_of(tensor: StoredTensor) -> str | None:
    """The backend that saved the tensor, if its file tells."""
    return tensor._saved_by


def scaling_of(tensor: StoredTensor) -> Scaling | None:
    return tensor._scaling


def with_new_axis(tensor: StoredTensor, dim: int) -> StoredTensor:
    """What indexing with ``None`` gives, at a fraction of the cost: experts are stacked so."""
    old = tensor.shape
    shape, axes = (*old[:dim], 1, *old[dim:]), _axes_around(dim, len(old))
    return tensor._rearranged(lambda recipe: recipe.view(shape, axes))


@functools.cache
def _axes_around(new: int, count: int) -> tuple[Axis, ...]:
    return tuple(Axis(0, 1, dim + (dim >= new)) for dim in range(count))


def with_saver(tensor: StoredTensor, saver: str | None) -> StoredTensor:
    """The same tensor, as if that backend had saved it."""
    return StoredTensor(tensor._recipe, saver, tensor._scaling)


def dtype_name(tensor: StoredTensor) -> str:
    """The dtype in words, also where NumPy has none for it."""
    unreadable = unreadable_in(tensor._recipe)
    return unreadable.kind if unreadable else tensor.dtype.name


def chunking_of(tensor: StoredTensor) -> tuple[int, tuple[int, ...]]:
    """How many chunks the tensor was saved in, and the dimensions along which it was cut."""
    recipe = tensor._recipe
    if not isinstance(recipe, Mosaic):
        return 1, ()
    cut = (
        dim
        for dim, size in enumerate(recipe.shape)
        if any(len(piece.box[dim]) < size for piece in recipe.pieces)
    )
    return len(recipe.pieces), tuple(cut)

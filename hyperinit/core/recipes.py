"""Recipes: the sources that say how a model's code would have filled a tensor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from hyperinit.core import boxes, kernel
from hyperinit.core.boxes import Box, Shape
from hyperinit.core.dtypes import FLOAT32, Array, DType, as_dtype, is_floating
from hyperinit.core.errors import RecipeError, UsageError
from hyperinit.core.sources import SCRATCH, Axis, Context, Elementwise, Source, reaching, walk
from hyperinit.core.stream import Distribution, Key


class Constant(Source):
    """One value everywhere."""

    def __init__(self, shape: Sequence[int], dtype: object, value: Any) -> None:
        super().__init__(shape, as_dtype(dtype))
        self.value = np.empty((), self.dtype)
        kernel.convert(np.asarray(value), self.value)

    def view(self, shape: Shape, axes: Sequence[Axis]) -> Source:
        return self.reshape(shape)

    def reshape(self, shape: Shape) -> Source:
        return self if shape == self.shape else Constant(shape, self.dtype, self.value)

    def fill(self, box: Box, out: Array, context: Context) -> None:
        value = np.empty((), out.dtype)
        kernel.convert(self.value, value)
        out[...] = value


def constant_in(array: Array) -> Constant | None:
    """A stand-in for an array of one value, by its bytes: NaN and negative zero count too."""
    raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    ahead, behind = raw[array.itemsize :], raw[: -array.itemsize]
    parts = (slice(start, start + SCRATCH) for start in range(0, ahead.size, SCRATCH))
    if all(np.array_equal(ahead[part], behind[part]) for part in parts):
        return Constant(array.shape, array.dtype, array.flat[0] if array.size else 0)
    return None


class Values(Source):
    """Values that are already in memory. The array must not change afterwards."""

    def __init__(self, array: Array) -> None:
        super().__init__(array.shape, array.dtype)
        self.array = array

    def fill(self, box: Box, out: Array, context: Context) -> None:
        kernel.convert(self.array[boxes.index_of(box)], out)


class Unwritten(Source):
    """Memory that the model's code allocated and never wrote. It becomes zeros, with a warning."""

    def __init__(self, shape: Sequence[int], dtype: object) -> None:
        super().__init__(shape, as_dtype(dtype))

    def fill(self, box: Box, out: Array, context: Context) -> None:
        out[...] = 0


class Unknown(Source):
    """A tensor without a recipe. ``reason`` follows its name in the error, and says what to do."""

    def __init__(self, shape: Sequence[int], dtype: object, reason: str) -> None:
        super().__init__(shape, as_dtype(dtype))
        self.reason = reason

    def fill(self, box: Box, out: Array, context: Context) -> None:
        raise RecipeError(f"The values of a tensor are needed, but it {self.reason}")


@dataclass(frozen=True)
class Sampler:
    """A distribution that only its framework can draw from: ``sample(shape, seed)``."""

    name: str
    sample: Callable[[Shape, int], Array]


class Draw(Source):
    """One use of randomness.

    ``distribution`` may be a function of the shape. It is then asked again with the global shape
    if the tensor turns out to have been built with a local one.
    """

    _serials = itertools.count()

    def __init__(
        self,
        shape: Sequence[int],
        dtype: object,
        distribution: Distribution | Sampler | Callable[[Shape], Distribution],
    ) -> None:
        super().__init__(shape, as_dtype(dtype))
        self.rule = distribution
        self.distribution = distribution(self.shape) if callable(distribution) else distribution
        self.portable = not isinstance(self.distribution, Sampler)
        self.random = True
        self.serial = next(self._serials)
        self.fixed_key: Key | None = None  # Set once the model's code has seen the values.

    def resized(self, shape: Shape) -> Draw:
        """The same draw as a model of another size would have made it."""
        draw = Draw(shape, self.dtype, self.rule)
        draw.serial = self.serial
        return draw

    def key(self, context: Context) -> Key:
        return context.keys[self.serial] if self.fixed_key is None else self.fixed_key

    def fill(self, box: Box, out: Array, context: Context) -> None:
        if isinstance(self.distribution, Sampler):
            sample, seed = self.distribution.sample, self.key(context).seed
            _fill_from_whole(self, lambda: sample(self.shape, seed), box, out, context)
        else:
            offset, strides = boxes.positions(self.shape, box)
            kernel.draw(self.distribution, self.key(context), out, offset, strides)


class Replay(Source):
    """Any other computation: ``run`` takes the inputs as whole arrays of its own."""

    portable = False

    def __init__(
        self,
        shape: Sequence[int],
        dtype: object,
        name: str,
        run: Callable[..., Array],
        inputs: Sequence[Source] = (),
    ) -> None:
        super().__init__(shape, as_dtype(dtype), *inputs)
        self.name, self.run = name, run

    def fill(self, box: Box, out: Array, context: Context) -> None:
        _fill_from_whole(self, lambda: self._replay(context), box, out, context)

    def _replay(self, context: Context) -> Array:
        """Work up from the inputs and drop what is spent: chains can be thousands long."""
        reached = set(reaching(self))
        steps = [step for step in walk(self) if step in reached]
        last_use: dict[Source, Source] = {self: self}
        position = {step: number for number, step in enumerate(steps)}
        for step in reversed(steps):
            user = step if isinstance(step, Replay) else last_use[step]
            for source in step.inputs:
                last_use[source] = max(last_use.get(source, user), user, key=position.__getitem__)
        spent: dict[Source, list[Source]] = {}
        for source in steps[:-1]:
            spent.setdefault(last_use[source], []).append(source)

        scratch = replace(context, replayed={})
        for step in (step for step in steps if isinstance(step, Replay)):
            values = step.run(*(source.compute(scratch) for source in step.inputs))
            scratch.replayed[step] = _checked(step, values)
            for source in spent.get(step, ()):
                scratch.replayed.pop(source, None)
        return scratch.replayed[self]


def _fill_from_whole(
    source: Source, compute: Callable[[], Array], box: Box, out: Array, context: Context
) -> None:
    if source not in context.replayed:
        context.replayed[source] = _checked(source, compute())
    kernel.convert(context.replayed[source][boxes.index_of(box)], out)


def _checked(source: Source, values: Array) -> Array:
    values = np.asarray(values)
    if values.shape != source.shape:
        raise RecipeError(f"An initialiser gave shape {values.shape} instead of {source.shape}.")
    return values.astype(source.dtype, copy=False)


Operation: TypeAlias = Literal["add", "sub", "mul", "div", "max", "min", "erfinv"]

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    # NumPy's own maximum and minimum leave the sign of a zero to the processor.
    "max": lambda a, b: np.where((a >= b) | (a != a), a, b),
    "min": lambda a, b: np.where((a <= b) | (a != a), a, b),
    "erfinv": kernel.erfinv,
}


class Pointwise(Elementwise):
    """One portable float32 operation on recipes and numbers, which broadcast.

    The result has the dtype of the first recipe. It is rounded only when the tensor is filled.
    """

    def __init__(self, operation: Operation, *operands: Source | float) -> None:
        recipes = [operand for operand in operands if isinstance(operand, Source)]
        if operation not in _OPERATIONS or not recipes:
            raise UsageError(f"Pointwise takes one of {list(_OPERATIONS)}, and a recipe.")
        shape = np.broadcast_shapes(*(recipe.shape for recipe in recipes))
        inputs = (
            each.broadcast(shape) if isinstance(each, Source) else Constant(shape, FLOAT32, each)
            for each in operands
        )
        super().__init__(shape, recipes[0].dtype, *inputs)
        self.operation = operation

    def fill(self, box: Box, out: Array, context: Context) -> None:
        steps = [step for step in walk(self, only=Pointwise) if isinstance(step, Pointwise)]
        for slab in boxes.slabs(out.shape, SCRATCH):
            with np.errstate(all="ignore"):
                values = _evaluate(steps, boxes.compose(box, slab), context)
            target = out[boxes.index_of(slab)]
            kernel.convert(np.broadcast_to(values, target.shape), target)


def _evaluate(steps: Sequence[Pointwise], box: Box, context: Context) -> Array:
    """A box of the last step, in float32. Chains can be thousands long, so spent values go."""
    last_use = {source: step for step in steps for source in step.inputs}
    known: dict[Source, Array] = {}

    def values_of(source: Source) -> Array:
        if isinstance(source, Constant):
            return source.value.astype(FLOAT32)
        if source not in known:
            known[source] = source.compute(context, box, FLOAT32)
        return known[source]

    for step in steps:
        known[step] = np.asarray(_OPERATIONS[step.operation](*map(values_of, step.inputs)))
        for source in step.inputs:
            if last_use[source] is step:
                known.pop(source, None)
    return known[steps[-1]]


class Cast(Elementwise):
    """A source in another dtype. Random floats pass through, so that they are rounded once."""

    def __init__(self, base: Source, dtype: DType) -> None:
        super().__init__(base.shape, dtype, base)
        self.base = base
        self.rounds = not (base.random and is_floating(base.dtype) and is_floating(dtype))

    @property
    def order(self) -> tuple[int, ...]:
        return self.base.order

    def view(self, shape: Shape, axes: Sequence[Axis]) -> Source:
        return Cast(self.base.view(shape, axes), self.dtype)

    def fill(self, box: Box, out: Array, context: Context) -> None:
        if not self.rounds or out.dtype == self.dtype:
            self.base.fill(box, out, context)
            return
        for slab in boxes.slabs(out.shape, SCRATCH):
            values = self.base.compute(context, boxes.compose(box, slab), self.dtype)
            kernel.convert(values, out[boxes.index_of(slab)])


def cast(source: Source, dtype: object) -> Source:
    """The source in another dtype."""
    dtype = as_dtype(dtype)
    if dtype == source.dtype:
        return source
    if isinstance(source, Constant):
        return Constant(source.shape, dtype, source.value)
    return Cast(source, dtype)


def reinterpreted(source: Source, dtype: DType) -> Source:
    """The same bytes as another dtype, in one dimension if it differs."""
    if dtype == source.dtype:
        return source
    size = math.prod(source.shape) * source.dtype.itemsize // dtype.itemsize
    return Replay((size,), dtype, "view", lambda old: old.reshape(-1).view(dtype), [source])


def draws_in(recipe: Source) -> list[Draw]:
    """The draws that reach the tensor, in the order in which the model's code made them."""
    if isinstance(recipe, Draw):
        return [recipe]
    sources = reaching(recipe) if recipe.random else []
    return sorted((each for each in sources if isinstance(each, Draw)), key=lambda d: d.serial)


def unknown_in(recipe: Source) -> Unknown | None:
    """What keeps a recipe from being filled."""
    return next((source for source in reaching(recipe) if isinstance(source, Unknown)), None)


def is_portable(recipe: Source) -> bool:
    return all(source.portable for source in walk(recipe))

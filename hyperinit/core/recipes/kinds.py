"""The recipes that say how a model's code would have filled a tensor."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from hyperinit.core.dtypes import FLOAT32, Array, DType, as_dtype, is_floating
from hyperinit.core.errors import RecipeError, UsageError
from hyperinit.core.layout import boxes
from hyperinit.core.layout.boxes import Box, Shape
from hyperinit.core.random import kernel
from hyperinit.core.random.stream import Distribution, Key
from hyperinit.core.recipes.base import SCRATCH, Axis, Context, Elementwise, Recipe, reaching, walk


class Constant(Recipe):
    """One value everywhere."""

    def __init__(self, shape: Sequence[int], dtype: object, value: Any) -> None:
        super().__init__(shape, as_dtype(dtype))
        self.value = np.empty((), self.dtype)
        kernel.convert(np.asarray(value), self.value)

    def view(self, shape: Shape, axes: Sequence[Axis]) -> Recipe:
        return self.reshape(shape)

    def reshape(self, shape: Shape) -> Recipe:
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


class Values(Recipe):
    """Values that are already in memory. The array must not change afterwards."""

    def __init__(self, array: Array) -> None:
        super().__init__(array.shape, array.dtype)
        self.array = array

    def fill(self, box: Box, out: Array, context: Context) -> None:
        kernel.convert(self.array[boxes.index_of(box)], out)


class Unwritten(Recipe):
    """Memory that the model's code allocated and never wrote. It becomes zeros, with a warning."""

    def __init__(self, shape: Sequence[int], dtype: object) -> None:
        super().__init__(shape, as_dtype(dtype))

    def fill(self, box: Box, out: Array, context: Context) -> None:
        out[...] = 0


class Unknown(Recipe):
    """A tensor without a recipe. ``reason`` follows its name in the error, and says what to do."""

    def __init__(self, shape: Sequence[int], dtype: object, reason: str) -> None:
        super().__init__(shape, as_dtype(dtype))
        self.reason, self.unknown = reason, True

    def fill(self, box: Box, out: Array, context: Context) -> None:
        raise RecipeError(f"The values of a tensor are needed, but it {self.reason}")


@dataclass(frozen=True)
class Sampler:
    """A distribution that only its framework can draw from: ``sample(shape, seed)``."""

    name: str
    sample: Callable[[Shape, int], Array]


class Draw(Recipe):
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


class Replay(Recipe):
    """Any other computation: ``run`` takes the inputs as whole arrays of its own."""

    portable = False

    def __init__(
        self,
        shape: Sequence[int],
        dtype: object,
        name: str,
        run: Callable[..., Array],
        inputs: Sequence[Recipe] = (),
    ) -> None:
        super().__init__(shape, as_dtype(dtype), *inputs)
        self.name, self.run = name, run

    def fill(self, box: Box, out: Array, context: Context) -> None:
        _fill_from_whole(self, lambda: self._replay(context), box, out, context)

    def _replay(self, context: Context) -> Array:
        """Work up from the inputs and drop what is spent: chains can be thousands long."""
        reached = set(reaching(self))
        steps = [step for step in walk(self) if step in reached]
        last_use: dict[Recipe, Recipe] = {self: self}
        position = {step: number for number, step in enumerate(steps)}
        for step in reversed(steps):
            user = step if isinstance(step, Replay) else last_use[step]
            for recipe in step.inputs:
                last_use[recipe] = max(last_use.get(recipe, user), user, key=position.__getitem__)
        spent: dict[Recipe, list[Recipe]] = {}
        for recipe in steps[:-1]:
            spent.setdefault(last_use[recipe], []).append(recipe)

        scratch = replace(context, replayed={})
        for step in (step for step in steps if isinstance(step, Replay)):
            values = step.run(*(recipe.compute(scratch) for recipe in step.inputs))
            scratch.replayed[step] = _checked(step, values)
            for recipe in spent.get(step, ()):
                scratch.replayed.pop(recipe, None)
        return scratch.replayed[self]


def _fill_from_whole(
    recipe: Recipe, compute: Callable[[], Array], box: Box, out: Array, context: Context
) -> None:
    if recipe not in context.replayed:
        context.replayed[recipe] = _checked(recipe, compute())
    kernel.convert(context.replayed[recipe][boxes.index_of(box)], out)


def _checked(recipe: Recipe, values: Array) -> Array:
    values = np.asarray(values)
    if values.shape != recipe.shape:
        raise RecipeError(f"An initialiser gave shape {values.shape} instead of {recipe.shape}.")
    return values.astype(recipe.dtype, copy=False)


Operation: TypeAlias = Literal["add", "sub", "mul", "div", "max", "min", "erfinv"]

_RECENT = 32  # results, of at most `SCRATCH` elements each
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

    def __init__(self, operation: Operation, *operands: Recipe | float) -> None:
        recipes = [operand for operand in operands if isinstance(operand, Recipe)]
        if operation not in _OPERATIONS or not recipes:
            raise UsageError(f"Pointwise takes one of {list(_OPERATIONS)}, and a recipe.")
        shape = np.broadcast_shapes(*(recipe.shape for recipe in recipes))
        inputs = (
            each.broadcast(shape) if isinstance(each, Recipe) else Constant(shape, FLOAT32, each)
            for each in operands
        )
        super().__init__(shape, recipes[0].dtype, *inputs)
        self.operation = operation

    def fill(self, box: Box, out: Array, context: Context) -> None:
        for slab in boxes.slabs(out.shape, SCRATCH):
            with np.errstate(all="ignore"):
                values = _evaluate(self, boxes.compose(box, slab), context)
            target = out[boxes.index_of(slab)]
            kernel.convert(np.broadcast_to(values, target.shape), target)


def _evaluate(last: Pointwise, box: Box, context: Context) -> Array:
    """A box in float32. Chains can be thousands long, so spent values go."""
    recent = {} if context.recent is None else context.recent
    if (last, box) in recent:
        return recent[last, box]
    context = replace(context, recent=recent)
    known: dict[Recipe, Array] = {}

    def is_step(recipe: Recipe) -> bool:
        if (recipe, box) in recent:
            known[recipe] = recent[recipe, box]
        return isinstance(recipe, Pointwise) and recipe not in known

    def values_of(recipe: Recipe) -> Array:
        if isinstance(recipe, Constant):
            return recipe.value.astype(FLOAT32)
        if recipe not in known:
            known[recipe] = recipe.compute(context, box, FLOAT32)
        return known[recipe]

    steps = [step for step in walk(last, is_step) if isinstance(step, Pointwise)]
    last_use = {recipe: step for step in steps for recipe in step.inputs}
    for step in steps:
        known[step] = np.asarray(_OPERATIONS[step.operation](*map(values_of, step.inputs)))
        for recipe in step.inputs:
            if last_use[recipe] is step:
                known.pop(recipe, None)
    if len(recent) >= _RECENT:
        del recent[next(iter(recent))]
    return recent.setdefault((last, box), known[last])


class Cast(Elementwise):
    """A recipe in another dtype. Random floats pass through, so that they are rounded once."""

    def __init__(self, base: Recipe, dtype: DType) -> None:
        super().__init__(base.shape, dtype, base)
        self.base = base
        self.rounds = not (base.random and is_floating(base.dtype) and is_floating(dtype))

    @property
    def order(self) -> tuple[int, ...]:
        return self.base.order

    def view(self, shape: Shape, axes: Sequence[Axis]) -> Recipe:
        return Cast(self.base.view(shape, axes), self.dtype)

    def fill(self, box: Box, out: Array, context: Context) -> None:
        if not self.rounds or out.dtype == self.dtype:
            self.base.fill(box, out, context)
            return
        for slab in boxes.slabs(out.shape, SCRATCH):
            values = self.base.compute(context, boxes.compose(box, slab), self.dtype)
            kernel.convert(values, out[boxes.index_of(slab)])


def cast(recipe: Recipe, dtype: object) -> Recipe:
    """The recipe in another dtype."""
    dtype = as_dtype(dtype)
    if dtype == recipe.dtype:
        return recipe
    if isinstance(recipe, Constant):
        return Constant(recipe.shape, dtype, recipe.value)
    return Cast(recipe, dtype)


def reinterpreted(recipe: Recipe, dtype: DType) -> Recipe:
    """The same bytes as another dtype, in one dimension if it differs."""
    if dtype == recipe.dtype:
        return recipe
    size = math.prod(recipe.shape) * recipe.dtype.itemsize // dtype.itemsize
    return Replay((size,), dtype, "view", lambda old: old.reshape(-1).view(dtype), [recipe])


def draws_in(recipe: Recipe) -> list[Draw]:
    """The draws that reach the tensor, in the order in which the model's code made them."""
    if isinstance(recipe, Draw):
        return [recipe]
    recipes = reaching(recipe) if recipe.random else []
    return sorted((each for each in recipes if isinstance(each, Draw)), key=lambda d: d.serial)


def unknown_in(recipe: Recipe) -> Unknown | None:
    """What keeps a recipe from being filled."""
    steps = reaching(recipe) if recipe.unknown else []
    return next((step for step in steps if isinstance(step, Unknown)), None)


def is_portable(recipe: Recipe) -> bool:
    steps = [recipe] if recipe.from_portable else walk(recipe)  # The others may be overwritten.
    return all(step.portable for step in steps)

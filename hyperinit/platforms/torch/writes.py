"""The operators that have portable recipes, which can be computed a box at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from hyperinit.core.recipes.joining import concatenated
from hyperinit.platforms.torch.arrays import CPU, as_array, as_tensor
from hyperinit.platforms.torch.calls import Call, tensors_in
from hyperinit.platforms.torch.initializers import with_fans
from hyperinit.plugins import Constant, Draw, Normal, Pointwise, Recipe, Uniform, Unwritten, cast

Read: TypeAlias = Callable[[torch.Tensor], Recipe]

_EMPTY = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
}
_ZEROS = {"zeros", "zeros_like", "new_zeros", "zero_"}
_ONES = {"ones", "ones_like", "new_ones"}
_FILLS = {"full": "fill_value", "full_like": "fill_value", "new_full": "fill_value"}
_FILLS |= {"fill_": "value", "fill": "value", "scalar_tensor": "s"}
_COPIES = {"copy_": "src", "clone": "self", "_to_copy": "self", "lift_fresh_copy": "self"}
_UNIFORM = {"uniform_", "rand", "rand_like"}
_NORMAL = {"normal_", "normal", "randn", "randn_like"}
_FILLING = {*_EMPTY, *_ZEROS, *_ONES, *_FILLS, *_COPIES}
_DRAWING = _UNIFORM | _NORMAL
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "neg", "clamp", "clamp_min", "clamp_max"}


def fills_or_copies(call: Call) -> bool:
    """Whether the result has its first argument's shape or a given one, and is cheap to infer."""
    name = call.op.name
    return name in _FILLING or (name in _DRAWING and not call.read)


def portable_recipe(call: Call, result: torch.Tensor, read: Read) -> Recipe | None:
    """The recipe of a call's one result, whose shape and dtype ``result`` has."""
    name, shape, dtype = call.op.name, tuple(result.shape), result.dtype
    if name in _EMPTY:
        return Unwritten(shape, dtype) if result.numel() else Constant(shape, dtype, 0)
    if name in _ZEROS or name in _ONES:
        return Constant(shape, dtype, name in _ONES)
    if argument := _FILLS.get(name) or _COPIES.get(name):
        value = call[argument]
        if not isinstance(value, torch.Tensor):
            return filled(result, value)
        recipe = read(value)
        is_ours_to_cast = recipe.random or value.dtype == dtype or _saturates(dtype)
        return cast(recipe, dtype).broadcast(shape) if is_ours_to_cast else None
    if name in ("cat", "stack"):
        return _joined(call, result, read)
    if name == "constant_pad_nd" and min(call["pad"], default=0) >= 0:
        return _padded(call, result, read)
    operation = name.rstrip("_")
    if operation in _ARITHMETIC or operation == "erfinv":
        recipes = {id(tensor): read(tensor) for tensor in call.read}
        if operation != "erfinv" and all(isinstance(each, Constant) for each in recipes.values()):
            return _folded(call, result, recipes)
        if dtype.is_floating_point and any(each.random for each in recipes.values()):
            formula = _pointwise(call, lambda tensor: cast(recipes[id(tensor)], dtype))
            return formula and formula.broadcast(shape)
    if dtype.is_floating_point and name in _DRAWING:
        return _drawn(call, result, read)
    return None


@functools.cache
def _saturates(dtype: torch.dtype) -> bool:
    """Our cast to this float8 saturates. Up to PyTorch 2.10, its own gives NaN."""
    return (
        dtype != torch.float8_e4m3fn or not torch.tensor(1e3, device=CPU).to(dtype).float().isnan()
    )


def filled(result: torch.Tensor, value: complex) -> Recipe:
    element = torch.full((), value, dtype=result.dtype, device=CPU)
    return Constant(result.shape, result.dtype, as_array(element))


def _padded(call: Call, result: torch.Tensor, read: Read) -> Recipe:
    inner = call["self"]
    before = [*call["pad"][::2], *[0] * inner.ndim][: inner.ndim][::-1]
    region = tuple(range(n, n + size) for n, size in zip(before, inner.shape, strict=True))
    return filled(result, call["value"]).overwrite(region, read(inner))


def _drawn(call: Call, result: torch.Tensor, read: Read) -> Recipe:
    shape, dtype = tuple(result.shape), result.dtype
    if call.op.name in _UNIFORM:
        low, high = call["from"], call["to"]
        uniform = Uniform(0.0, 1.0) if low is None else Uniform(low, high)
        return Draw(shape, dtype, with_fans(shape, uniform))
    mean, std = (0.0, 1.0) if call["mean"] is None else (call["mean"], call["std"])
    if not call.read:
        return Draw(shape, dtype, with_fans(shape, Normal(mean, std)))
    mean, std = (read(each) if isinstance(each, torch.Tensor) else each for each in (mean, std))
    return Pointwise("add", Pointwise("mul", Draw(shape, dtype, Normal(0.0, 1.0)), std), mean)


def _pointwise(call: Call, read: Read) -> Recipe | None:
    def operand(name: str) -> Any:
        return read(value) if isinstance(value := call[name], torch.Tensor) else value

    def scaled(value: Any) -> Any:
        if call["alpha"] == 1:
            return value
        is_recipe = isinstance(value, Recipe)
        return Pointwise("mul", value, call["alpha"]) if is_recipe else value * call["alpha"]

    recipe = operand("self")
    match call.op.name.rstrip("_"):
        case "add" | "sub" as operation:
            return Pointwise(operation, recipe, scaled(operand("other")))
        case "rsub":
            return Pointwise("sub", operand("other"), scaled(recipe))
        case "mul" | "div" as operation:
            return None if call["rounding_mode"] else Pointwise(operation, recipe, operand("other"))
        case "neg":
            return Pointwise("mul", recipe, -1.0)
        case "erfinv":
            return Pointwise("erfinv", recipe)
    if call["min"] is not None:
        recipe = Pointwise("max", recipe, operand("min"))
    if call["max"] is not None:
        recipe = Pointwise("min", recipe, operand("max"))
    return recipe  # type: ignore[no-any-return]


def _folded(call: Call, result: torch.Tensor, recipes: dict[int, Any]) -> Recipe:
    """Exact arithmetic on constants is a constant. PyTorch computes it on one element."""

    def element(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in recipes:
            return torch.empty((1,) * tensor.ndim, dtype=tensor.dtype, device=CPU)
        return as_tensor(recipes[id(tensor)].value.copy()).view((1,) * tensor.ndim)

    return Constant(result.shape, result.dtype, as_array(call.map(element).run()).reshape(()))


def _joined(call: Call, result: torch.Tensor, read: Read) -> Recipe:
    """For ``cat`` and ``stack``, which differ in a dimension of size 1."""
    dim = call["dim"] % result.ndim
    before, after = tuple(result.shape[:dim]), tuple(result.shape[dim + 1 :])
    parts = [
        cast(read(each), result.dtype).reshape(
            (*before, each.numel() // math.prod(before + after), *after)
        )
        for each in tensors_in([call["tensors"]])
        if each.numel()
    ]
    return (
        concatenated(parts, dim, parts[0].dtype) if parts else Unwritten(result.shape, result.dtype)
    )

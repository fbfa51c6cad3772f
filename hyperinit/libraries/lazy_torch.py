"""Runs a library's PyTorch code on stored tensors, without reading them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

from hyperinit.checkpoint.stored.tensors import StoredTensor, concat, recipe_of, with_new_axis
from hyperinit.core.dtypes import Array, DType, as_dtype, is_floating
from hyperinit.core.recipes.kinds import Constant, Replay, Values, cast
from hyperinit.platforms.torch.arrays import as_array, as_tensor, torch_dtype
from hyperinit.platforms.torch.internals import without_dispatch_modes, without_torch_functions

Rule: TypeAlias = Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]]


class NeedsValues(BaseException):
    """An operator does more than move values. No library's ``except Exception`` may hide it."""


class LazyTensor(torch.Tensor):
    """A stored tensor that can be cut, joined and permuted by PyTorch's operators."""

    stored: StoredTensor

    def __new__(cls, stored: StoredTensor) -> Any:
        dtype = torch_dtype(stored.dtype)
        tensor = cls._make_wrapper_subclass(cls, stored.shape, dtype=dtype, device="cpu")
        tensor.stored = stored
        return tensor

    @classmethod
    def __torch_dispatch__(
        cls, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        move = _MOVES.get(func.overloadpacket.__name__)
        if move is None or any(isinstance(each, torch.dtype) for each in args):
            raise NeedsValues
        result = move(*map(_unwrapped, args), **(kwargs or {}))
        return list(map(cls, result)) if isinstance(result, list) else cls(result)


def _unwrapped(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_unwrapped, value))
    if isinstance(value, torch.Tensor) and not isinstance(value, LazyTensor):
        raise NeedsValues
    return value.stored if isinstance(value, LazyTensor) else value


def _along(tensor: StoredTensor, dim: int, index: object) -> StoredTensor:
    return tensor[(*[slice(None)] * (dim % len(tensor.shape)), index)]


def _slice(
    tensor: StoredTensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> StoredTensor:
    return _along(tensor, dim, slice(start, end, step))


def _split(tensor: StoredTensor, sizes: int | list[int], dim: int = 0) -> list[StoredTensor]:
    if isinstance(sizes, int):
        sizes = [sizes] * -(-tensor.shape[dim] // sizes)
    elif sum(sizes) != tensor.shape[dim]:
        raise ValueError(f"the sizes {sizes} do not add up to dimension {dim} of {tensor.shape}")
    parts, start = [], 0
    for size in sizes:
        parts.append(_slice(tensor, dim, start, start := start + size))
    return parts


def _swap(tensor: StoredTensor, first: int = 0, second: int = -1) -> StoredTensor:
    order = list(range(len(tensor.shape)))
    order[first], order[second] = order[second], order[first]
    return tensor.transpose(order)


def _squeeze(tensor: StoredTensor, dims: int | list[int] | None = None) -> StoredTensor:
    count = len(tensor.shape)
    asked = range(count) if dims is None else [dims] if isinstance(dims, int) else dims
    gone = {dim % count for dim in asked if tensor.shape[dim] == 1}
    return tensor.reshape([size for dim, size in enumerate(tensor.shape) if dim not in gone])


def _unsqueeze(tensor: StoredTensor, dim: int) -> StoredTensor:
    return with_new_axis(tensor, dim % (len(tensor.shape) + 1))


def _to_copy(tensor: StoredTensor, dtype: Any = None, **_: object) -> StoredTensor:
    wanted = tensor.dtype if dtype is None else as_dtype(dtype)
    # Narrower types are quantised, and a cast would hide that.
    if not all(is_floating(each) and each.itemsize > 1 for each in (tensor.dtype, wanted)):
        raise NeedsValues
    return StoredTensor(cast(recipe_of(tensor), wanted))


def _zeros(tensor: StoredTensor, shape: list[int], dtype: Any = None, **_: object) -> StoredTensor:
    return StoredTensor(Constant(shape, dtype or tensor.dtype, 0))


_MOVES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["alias", "clone", "detach"], lambda tensor, **_: tensor),
    **dict.fromkeys(["view", "_unsafe_view"], StoredTensor.reshape),
    **dict.fromkeys(["split", "split_with_sizes"], _split),
    **dict.fromkeys(["t", "transpose"], _swap),
    "permute": StoredTensor.transpose,
    "slice": _slice,
    "select": _along,
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "unbind": lambda tensor, dim=0: [_along(tensor, dim, n) for n in range(tensor.shape[dim])],
    "cat": lambda tensors, dim=0: concat(tensors, dim),
    "stack": lambda tensors, dim=0: concat([_unsqueeze(each, dim) for each in tensors], dim),
    "new_zeros": _zeros,
    "_to_copy": _to_copy,
}


def stored_of(tensor: torch.Tensor) -> StoredTensor:
    return (
        tensor.stored if isinstance(tensor, LazyTensor) else StoredTensor(Values(as_array(tensor)))
    )


def run_rule(rule: Rule, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """What a rule gives. If it does more than move values, it runs when a result is read."""
    try:
        results = run_plainly(rule, {key: LazyTensor(each) for key, each in tensors.items()})
        return {name: stored_of(tensor) for name, tensor in results.items()}
    except NeedsValues:
        pass
    shapes = {key: shape_only(each.shape, each.dtype) for key, each in tensors.items()}
    inputs = [recipe_of(tensor) for tensor in tensors.values()]
    return {
        name: StoredTensor(
            Replay(each.shape, each.dtype, "rule", partial(_one, rule, list(tensors), name), inputs)
        )
        for name, each in run_plainly(rule, shapes).items()
    }


def _one(rule: Rule, keys: Sequence[str], name: str, *arrays: Array) -> Array:
    with without_dispatch_modes(), without_torch_functions():
        return as_array(rule(dict(zip(keys, map(as_tensor, arrays), strict=True)))[name])


def run_plainly(rule: Rule, tensors: dict[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
    """Past the recorder, if a block is open."""
    with without_dispatch_modes(), without_torch_functions(), torch.no_grad():
        return rule(tensors)


def shape_only(shape: Sequence[int], dtype: DType) -> torch.Tensor:
    with without_dispatch_modes(), without_torch_functions():
        return torch.empty(tuple(shape), dtype=torch_dtype(dtype), device="meta")

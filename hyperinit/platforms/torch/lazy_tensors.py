"""Stored tensors as a load hook sees them: rearranging one is free, and all else reads it."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch

from hyperinit.core.recipes.base import Context
from hyperinit.core.recipes.joining import concatenated_if_alike
from hyperinit.core.recipes.strided import read_strided
from hyperinit.platforms.torch import internals, storages
from hyperinit.platforms.torch.arrays import CPU, META, as_tensor, torch_dtype
from hyperinit.plugins import Recipe, cast

_aten = torch.ops.aten


class _Memory:
    """What a tensor and its views share. Once it is read, it may be written too."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    @cached_property
    def values(self) -> torch.Tensor:
        return as_tensor(self.recipe.compute(Context()))

    @property
    def is_read(self) -> bool:
        return "values" in vars(self)


class LazyTensor(torch.Tensor):
    """``outline`` is a meta tensor that says which view of the memory this is."""

    memory: _Memory
    outline: torch.Tensor

    __torch_function__ = torch.nn.Parameter.__torch_function__  # It is switched off.

    @classmethod
    def of(cls, recipe: Recipe) -> LazyTensor:
        outline = torch.empty(recipe.shape, dtype=torch_dtype(recipe.dtype), device=META)
        return cls._view(_Memory(recipe), outline)

    @classmethod
    def _view(cls, memory: _Memory, outline: torch.Tensor) -> LazyTensor:
        tensor: LazyTensor = internals.wrapper_like(cls, outline, CPU)
        tensor.memory, tensor.outline = memory, outline
        return tensor

    def recipe(self) -> Recipe | None:
        """``None`` once it has been read."""
        geometry = storages.geometry_of(self.outline)
        return None if self.memory.is_read else read_strided(self.memory.recipe, geometry)

    def read(self) -> torch.Tensor:
        return self.memory.values.as_strided(*storages.geometry_of(self.outline))

    @classmethod
    def __torch_dispatch__(
        cls, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in func.tags:
            raise NotImplementedError(f"{func} cannot change the shape of a lazy tensor.")
        if (lazy := cls._lazily(func, args, kwargs)) is not None:
            return lazy
        args, kwargs = internals.tree_map_only(cls, cls.read, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def _lazily(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        first = args[0] if args else None
        if func is _aten.cat.default:
            parts = [each.recipe() if isinstance(each, cls) else None for each in args[0]]
            recipes = [part for part in parts if part]
            dim = args[1] if args[1:] else 0
            joined = concatenated_if_alike(recipes, dim) if recipes == parts else None
            return joined and cls.of(joined)
        if not isinstance(first, cls):
            return None
        if (func.is_view and func is not _aten.view.dtype) or func is internals.UNSAFE_VIEW:
            views = func(first.outline, *args[1:], **kwargs)
            return internals.tree_map_only(
                torch.Tensor, lambda v: cls._view(first.memory, v), views
            )
        copies = func in (_aten.clone.default, internals.TO_COPY)
        if copies and kwargs.get("device") in (None, CPU) and (recipe := first.recipe()):
            return cls.of(cast(recipe, kwargs.get("dtype") or first.dtype))
        return None

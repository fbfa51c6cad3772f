"""PyTorch's part in honouring a module's load hooks, its own loader and its extra state."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from hyperinit.platforms.torch import blocks, internals, records, subclasses
from hyperinit.platforms.torch.arrays import META, as_array
from hyperinit.platforms.torch.host import HOST
from hyperinit.platforms.torch.lazy_tensors import LazyTensor
from hyperinit.plugins import Recipe, Values
from hyperinit.recording.load_hooks import LoadHooks, State

# These convert older names or take stored shapes. The rest of PyTorch's serve its wrappers.
_NEEDED = ("torch.ao.", "torch.nn.utils.", "torch.nn.modules.lazy")


class TorchLoadHooks(LoadHooks):
    host = HOST

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def is_harmless(self, function: Any) -> bool:
        function = getattr(function, "hook", function)  # PyTorch wraps a pre-hook.
        home = getattr(function, "__module__", None) or ""
        return home.startswith("torch.") and not home.startswith(_NEEDED)

    @contextmanager
    def outside_blocks(self) -> Iterator[None]:
        wants_gradients = torch.is_grad_enabled()
        with (
            blocks.suspended(),
            torch.inference_mode(False),
            torch.set_grad_enabled(wants_gradients),
        ):
            yield

    def tensor_of(self, recipe: Recipe, *, lazy: bool) -> Any:
        with self.outside_blocks():
            return LazyTensor.of(recipe) if lazy else LazyTensor.of(recipe).read()

    def recipe_of(self, tensor: Any) -> Recipe | None:
        with self.outside_blocks():
            if isinstance(tensor, LazyTensor):
                return tensor.recipe() or Values(as_array(tensor.read()))
            is_deferred = isinstance(tensor, torch.Tensor) and tensor.is_meta
            return records.recipe_of(tensor) if is_deferred else None

    def copy_of(self, tensor: Any) -> Any:
        with self.outside_blocks():
            return subclasses.cloned(tensor)

    def prepare(
        self, layer: Any, state: State, prefix: str, metadata: dict[str, Any], undo: ExitStack
    ) -> State | None:
        own = [*internals.own_parameters(layer).values(), *internals.own_buffers(layer).values()]
        shapeless = [(tensor, type(tensor)) for tensor in own if nn.parameter.is_lazy(tensor)]
        deferring = bool(shapeless) and self._is_deferred
        for tensor, kind in shapeless:
            undo.callback(_take_shape_away, tensor, kind, tensor.device)
        try:
            return super().prepare(layer, state, prefix, metadata, undo)
        finally:
            with self.outside_blocks():
                _read_kept_tensors(layer)
                for tensor, kind in shapeless:
                    if deferring and type(tensor) is not kind:
                        internals.become(tensor, torch.empty_like(tensor, device=META))

    def finish(
        self, layer: Any, state: State, prefix: str, metadata: dict[str, Any], extra: State
    ) -> None:
        super().finish(layer, state, prefix, metadata, extra)
        with self.outside_blocks():
            _read_kept_tensors(layer)

    @functools.cached_property
    def _is_deferred(self) -> bool:
        """Whether lazy layers are to be deferred too, so that a plan and a dtype apply to them."""
        return any(each.is_meta for each in self._model.parameters())


def _take_shape_away(tensor: torch.Tensor, kind: type, device: torch.device) -> None:
    if not nn.parameter.is_lazy(tensor):
        with internals.unrecorded():
            internals.become(tensor, torch.empty(0, dtype=tensor.dtype, device=device))
        tensor.__class__ = kind


def _read_kept_tensors(layer: nn.Module) -> None:
    """A hook may have put a tensor of the state on a module, which must not depend on the file."""
    for module in layer.modules():
        parameters = internals.own_parameters(module)
        for table in (vars(module), parameters, internals.own_buffers(module)):
            for name, kept in list(table.items()):
                if isinstance(kept, LazyTensor):
                    values = kept.read()
                    table[name] = (
                        nn.Parameter(values, kept.requires_grad) if table is parameters else values
                    )

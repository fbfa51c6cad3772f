"""The steps of transformers 5's ``from_pretrained`` that differ in a block."""

from __future__ import annotations

import functools
import glob
import logging
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from transformers import modeling_utils

from hyperinit.checkpoint.stored.tensors import StoredTensor
from hyperinit.core.filling.garbage import pausing_collection
from hyperinit.core.layout.specs import TensorSpec
from hyperinit.libraries.transformers import rules5, ties
from hyperinit.libraries.transformers.deferring import OptionNeedsValues, Wrapper, make_recipes
from hyperinit.libraries.transformers.files import WeightsFile, stored_in
from hyperinit.platforms.torch.arrays import as_tensor
from hyperinit.platforms.torch.blocks import defers
from hyperinit.platforms.torch.internals import is_dtensor

_log = logging.getLogger(__name__)

NEED_VALUES = ()

_CONSTRUCTING = ContextVar("constructing", default=False)
_DISTRIBUTED = "_load_and_finalize_distributed_pretrained_model"


def wrappers() -> list[tuple[Any, str, Wrapper]]:
    base = modeling_utils.PreTrainedModel
    if not hasattr(modeling_utils, "LoadStateDictConfig"):
        raise ImportError("Earlier versions pass other arguments to _load_pretrained_model.")
    return [
        (base, "get_init_context", _noting_construction),
        (base, "init_weights", _not_while_constructing),
        (base, "_load_pretrained_model", _as_recipes),
        (modeling_utils, "_load_parameter_into_model", _keeping_shards),
        *([(base, _DISTRIBUTED, _refusing)] if hasattr(base, _DISTRIBUTED) else []),
    ]


@contextmanager
def _constructing() -> Iterator[None]:
    token = _CONSTRUCTING.set(defers())
    try:
        yield
    finally:
        _CONSTRUCTING.reset(token)


def _noting_construction(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: [_constructing(), *original(*args, **kwargs)]


def _not_while_constructing(original: Callable[..., Any]) -> Callable[..., Any]:
    """The library builds on the meta device, and initialises what the files lack afterwards.

    In a block it does not see that device. It would initialise now, and skip the later step.
    """
    return lambda model: None if _CONSTRUCTING.get() else original(model)


def _keeping_shards(original: Callable[..., Any]) -> Callable[..., Any]:
    """The library makes new shards by hand for what the files lack. They would have no recipe."""

    def put(model: Any, name: str, tensor: torch.Tensor) -> None:
        if not (defers() and is_dtensor(tensor)):
            original(model, name, tensor)

    return put


def _refusing(original: Callable[..., Any]) -> Callable[..., Any]:
    def load(*args: Any, **kwargs: Any) -> Any:
        if defers():
            raise OptionNeedsValues("its loader for distributed checkpoints")
        return original(*args, **kwargs)

    return load


class _CpuWhileDeferred:
    """The device that kernels are chosen for, at loading and at each ``train()`` or ``eval()``.

    The library refuses "meta". It asks the model itself once this has turned false.
    """

    type = "cpu"

    def __init__(self, model: Any) -> None:
        self._model = weakref.ref(model)

    def __bool__(self) -> bool:
        return (model := self._model()) is not None and model.device.type == "meta"

    def __deepcopy__(self, memo: dict[int, Any]) -> _CpuWhileDeferred:
        return _CpuWhileDeferred(memo.get(id(self._model()), self._model())) if self else self

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, ()


def _as_recipes(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def load(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **kwargs: Any
    ) -> Any:
        if not (checkpoint_files and isinstance(checkpoint_files[0], WeightsFile)):
            return original(model, state_dict, checkpoint_files, load_config, **kwargs)
        vars(model).setdefault("_kernels_device", _CpuWhileDeferred(model))
        return _load(model, stored_in(checkpoint_files), load_config), None

    return load


@pausing_collection
def _load(model: Any, stored: Mapping[str, StoredTensor], config: Any) -> Any:
    state, rules = model.state_dict(keep_vars=True), config.weight_mapping or []
    widened = set(rules5.planned(config.dtype_plan, state))
    specs = {
        name: TensorSpec(tensor.shape, torch.float32 if name in widened else tensor.dtype)
        for name, tensor in state.items()
        if isinstance(tensor, torch.Tensor)
    }
    found = rules5.sources(model, stored, state, rules)
    tensors = dict(rules5.converted(model, found, stored, specs))
    model._weight_conversions = [rule for rule in rules if rule.was_used()]  # for save_pretrained
    message = "transformers turns %d stored tensors into %d for the %s, by the rules %s."
    _log.debug(message, len(stored), len(tensors), type(model).__name__, model._weight_conversions)

    used = {key for source in found.values() for key in source.patterns}
    findings = rules5.findings(state.keys() - tensors.keys(), tensors.keys() - state.keys())
    rules5.note_unused(model, stored.keys() - used, rules, findings)
    tensors = {name: tensor for name, tensor in tensors.items() if name in state}
    for name, tensor in list(tensors.items()):
        if name.endswith("_extra_state"):
            holder = model.get_submodule(name.rpartition(".")[0])
            holder.set_extra_state(as_tensor(np.asarray(tensors.pop(name))))
        elif tensor.shape != specs[name].shape:
            findings.mismatched_keys.add((name, torch.Size(tensor.shape), state[name].shape))
            del tensors[name]

    _tie_copies(model, tensors)
    widened &= tensors.keys()
    for name in widened:
        if not isinstance(state[name], torch.nn.Parameter):
            state[name].data = state[name].float()
    make_recipes(model, tensors, dict.fromkeys(map(glob.escape, widened), "float32") or None)
    for name in tensors:
        _mark_as_loaded(model.get_parameter_or_buffer(name))
    return findings


def _tie_copies(model: Any, tensors: Mapping[str, StoredTensor]) -> None:
    """Where both names of a tie are stored, the library would compare their values."""
    declared = ties.declared_ties(model)
    for name in ties.contradicted(model, tensors):
        del declared[name]
    for name, source in declared.items():
        if name in tensors and source in tensors:
            parent, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(parent), leaf, model.get_parameter_or_buffer(source))


def _mark_as_loaded(tensor: torch.Tensor) -> None:
    tensor._is_hf_initialized = True
    if isinstance(tensor, torch.nn.Parameter) and not is_dtensor(tensor):
        tensor.requires_grad_(tensor.is_floating_point())  # The library makes a new parameter.

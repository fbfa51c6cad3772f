"""The steps of PEFT that would go wrong on deferred tensors."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from hyperinit.platforms.torch.blocks import defers, suspended
from hyperinit.platforms.torch.internals import is_dtensor
from hyperinit.plugins import patched


@contextmanager
def patches() -> Iterator[None]:
    """A release that lacks one of these functions does not need its patch."""
    wanted: list[tuple[str, str | None, str, Callable[..., Any]]] = [
        ("tuners.tuners_utils", "BaseTuner", "inject_adapter", _initialize_adapter),
        ("tuners.tuners_utils", "BaseTuner", "merge_and_unload", _merge),
        ("tuners.lora.layer", "LoraLayer", "_sync_tp_replicated_lora_weights", _synchronize),
        ("utils.save_and_load", None, "_reshard_dtensor_values_for_load", _load_shards),
        ("tuners.adamss.layer", None, "slice_pca", _decompose),
    ]
    with ExitStack() as stack:
        for module, kind, name, step in wanted:
            home = sys.modules.get(f"peft.{module}")
            owner = getattr(home, kind, None) if kind else home
            if original := getattr(owner, name, None):
                stack.enter_context(patched(owner, name, _while_deferring(step, original)))
        yield


def _while_deferring(step: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return step(*args, original=original, **kwargs) if defers() else original(*args, **kwargs)

    return call


def _initialize_adapter(tuner: Any, *args: Any, original: Any, **kwargs: Any) -> Any:
    """PEFT skips casts and some initialisers on the meta device.

    A block sees through such tests in a layer's constructor, where the first adapter is made, and
    in a function with "init" in its name, such as this one.
    """
    return original(tuner, *args, **kwargs)


def _merge(*args: Any, original: Any, **kwargs: Any) -> Any:
    """PEFT tells by their addresses that the embeddings are no longer tied, and these have none."""
    model = original(*args, **kwargs)
    with suppress(AttributeError, NotImplementedError):  # It need not be a language model.
        first, last = model.get_input_embeddings(), model.get_output_embeddings()
        if model.config.tie_word_embeddings and first.weight is not last.weight:
            model.config.tie_word_embeddings = False
    return model


def _synchronize(*_: object, **__: object) -> None:
    """Replicas get equal values from the seed. A broadcast would fix them now, without it."""


def _load_shards(model: Any, state: dict[str, Any], *, original: Any) -> Any:
    """PEFT would cut out this rank's part, but a deferred DTensor is written as a whole."""
    for name, shard in model.named_parameters():
        fits = name in state and state[name].shape == shard.shape
        if fits and is_dtensor(shard) and shard.is_meta:
            with torch.no_grad():
                state[name] = shard.copy_(state[name])
    return original(model, state)


def _decompose(
    weight: torch.Tensor, rank: int, device: Any, *args: Any, original: Any, **kwargs: Any
) -> Any:
    """AdaMSS seeds PyTorch's generator itself, and groups a weight's rows by the result.

    The groups are not saved. A deferred draw would give other ones than the adapter was trained on.
    """
    values = weight.detach().clone().numpy()
    with suspended():
        return original(torch.tensor(values), rank, torch.device("cpu"), *args, **kwargs)

"""What a deferred tensor says when it is asked for what it lacks."""

from __future__ import annotations

from typing import Any

from hyperinit.plugins import RecipeError


def label(tensor: Any) -> str:
    name = getattr(tensor, "name", None)
    return f"Parameter {name!r}" if name else f"A tensor of shape {tensor.shape}"


def still_deferred(tensor: Any) -> RecipeError:
    return RecipeError(
        f"{label(tensor)} has no values yet, because it was built under "
        "hyperinit.init_empty_weights(). Call hyperinit.materialize(model) or "
        "hyperinit.load(model, checkpoint) first."
    )


def cannot_move(tensor: Any, device: str) -> RecipeError:
    return RecipeError(
        f"{label(tensor)} is deferred, so it cannot move to {device!r}. Use "
        f"hyperinit.materialize(model, device={device!r}) or hyperinit.load instead."
    )

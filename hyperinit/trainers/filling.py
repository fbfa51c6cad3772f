"""What every trainer does with a deferred model, once it has sharded it or will not."""

from __future__ import annotations

from typing import Any

from hyperinit.api.materializing import materialize
from hyperinit.core.errors import UsageError
from hyperinit.core.recipes.kinds import Unknown
from hyperinit.plugins import choice


def is_deferred(model: Any) -> bool:
    """A model on PyTorch's own meta device is not: that one is the trainer's to deal with."""
    recipes = (info.recipe for info in choice.named("torch").adapter().describe(model))
    return any(recipe is not None and not isinstance(recipe, Unknown) for recipe in recipes)


def fill(model: Any, seed: int | None, device: object) -> None:
    """`materialize` a deferred model. All ranks of a sharded one must call this."""
    if not is_deferred(model):
        return
    backend = choice.named("torch").adapter()
    if any(info.spec.mesh for info in backend.describe(model)):
        device = None  # The engine knows better: it may offload.
        if seed is None:
            own = str(backend.seed()).encode()
            seed = int((backend._all_gather(own) or [own])[0])
    materialize(model, seed=seed, device=device)


def refuse_flattening(model: Any, engine: str, instead: str) -> None:
    if is_deferred(model):
        raise UsageError(
            f"{engine} flattens the weights that it shards, so a deferred model cannot be filled "
            f"shard by shard. Use {instead}. If every rank has room for the whole model, you can "
            "also call hyperinit.materialize first."
        )

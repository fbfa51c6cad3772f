"""fleet's `PipelineLayer`: gives each stage the names and the weights of the whole model."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import paddle
from paddle import nn
from paddle.distributed.fleet.meta_parallel import PipelineLayer, SharedLayerDesc

from hyperinit.platforms.paddle import internals, operands, records
from hyperinit.recording.blocks import Block

__all__ = ["PipelineLayer"]

# For a later stage: each shared layer as the first stage that uses it has built it, by its name.
_first_uses: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def children(pipeline: Any, *, other_stages: bool) -> dict[str, Any]:
    """A stage's layers, under the names that they have if one stage holds them all."""
    own = internals.own_sublayers(pipeline)
    found = {name: each for name, each in own.items() if not isinstance(each, internals.Chunk)}
    found |= {name: layer for name, _, layer in in_virtual_stages(pipeline)}
    if other_stages:  # Those that were given as layers, not described, exist on every rank.
        given = enumerate(internals.pipeline_steps(pipeline))
        found |= {str(index): step for index, step in given if isinstance(step, nn.Layer)}
    numbered = {name: found[name] for name in sorted(filter(str.isdigit, found), key=int)}
    shared = {name: layer for name, layer in found.items() if name.endswith("shared_layers")}
    first_uses = _first_uses.get(pipeline, {}) if other_stages else {}
    ordered = first_uses | shared | numbered | found
    return {name: layer for name, layer in ordered.items() if layer is not None}


def in_virtual_stages(pipeline: Any) -> Iterator[tuple[str, str, Any]]:
    """Each layer's name in the whole model, Paddle's name for it, and the layer."""
    for start, chunk in internals.own_sublayers(pipeline).items():
        if isinstance(chunk, internals.Chunk):
            for index, (name, step) in enumerate(internals.chunk_steps(chunk), int(start)):
                if isinstance(step, nn.Layer):
                    yield str(index), f"{start}.{name}", step
            for name, shared in internals.own_sublayers(chunk).items():
                if not name.isdigit():
                    yield f"{start}.{name}", f"{start}.{name}", shared


def synchronize(block: Block, original: Callable[..., None], /, pipeline: Any) -> None:
    """Paddle broadcasts a shared weight from its first stage. We record that stage's code."""
    for link in pipeline.shared_comm.values() if block.defers else ():
        key = next(key for key, layer in pipeline.shared_layers.items() if layer is link["layer"])
        is_first = paddle.distributed.get_rank() == min(link["ranks"])
        first = link["layer"] if is_first else _first_use(pipeline, key)
        for attribute in link["weight_attr"]:
            ours, theirs = getattr(link["layer"], attribute), getattr(first, attribute)
            with records.outside_blocks():
                if record := operands.use(ours):
                    record.write(operands.recipe_of(theirs).reshape(tuple(ours.shape)))
                    record.same_on_all_ranks = True
            for table in map(internals.own_parameters, first.sublayers(include_self=True)):
                table.update({name: ours for name, each in table.items() if each is theirs})
    original(pipeline)


def _first_use(pipeline: Any, key: str) -> Any:
    steps = internals.pipeline_steps(pipeline)
    first = next(s for s in steps if isinstance(s, SharedLayerDesc) and s.layer_name == key)
    with paddle.utils.unique_name.guard():  # Optimizers save their state by parameters' names.
        layer = first.build_layer()
    _first_uses.setdefault(pipeline, {})[f"shared_layers.{key}"] = layer
    return layer

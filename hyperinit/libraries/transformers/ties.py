"""Ties that a configuration asks for, and that the files contradict. transformers 5 undoes them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

import hyperinit
from hyperinit.checkpoint.loading.combining import HeldPart, same_values, sample_of
from hyperinit.checkpoint.stored.tensors import StoredTensor, recipe_of
from hyperinit.core.errors import MismatchError, warn
from hyperinit.core.filling.backend import TensorInfo
from hyperinit.core.recipes.joining import cut
from hyperinit.libraries.stand_ins import layers_of
from hyperinit.libraries.transformers.configuration import saved_configuration


def declared_ties(model: Any) -> dict[str, str]:
    """The model's own record of each tied name and its source. transformers 4 has none."""
    ties: dict[str, str] = getattr(model, "all_tied_weights_keys", {})
    return ties


def contradicted(model: Any, tensors: Mapping[str, StoredTensor]) -> dict[str, str]:
    """A few rows decide, so that all ranks agree. A tie that stays is checked when it is filled."""

    def differ(*pair: StoredTensor) -> bool:
        first, second = map(recipe_of, pair)
        if first.shape != second.shape or not first.shape:
            return first.shape != second.shape
        if isinstance(first, HeldPart) or isinstance(second, HeldPart):
            return False
        rows = sample_of(first.shape)
        return first is not second and not same_values(cut(first, rows), cut(second, rows))

    return {
        name: source
        for name, source in declared_ties(model).items()
        if name in tensors and source in tensors and differ(tensors[name], tensors[source])
    }


@contextmanager
def untied(
    model: Any, tensors: Mapping[str, StoredTensor], wanted: Mapping[str, TensorInfo]
) -> Iterator[bool]:
    ties = {
        name: source
        for name, source in contradicted(model, tensors).items()
        if name in wanted and source in wanted and wanted[name].tensor is wanted[source].tensor
    }
    with ExitStack() as undo:
        for name, source in ties.items():
            _untie(model, name, source, wanted[name], undo)
        yield bool(ties)
        if ties and saved_configuration(tensors).get("tie_word_embeddings") is not False:
            warn(
                f"The checkpoint has different values for {' and '.join(map(repr, ties))} than for "
                "what the model ties it to. As in from_pretrained, it is now a parameter of its "
                "own. Set tie_word_embeddings=False in the configuration."
            )
        undo.pop_all()


def _untie(model: Any, name: str, source: str, info: TensorInfo, undo: ExitStack) -> None:
    tied, leaf = info.tensor, name.rpartition(".")[2]
    holders = {
        prefix + leaf: layer
        for prefix, layer in layers_of(model)
        if dict(layer.named_parameters(recurse=False)).get(leaf) is tied
    }
    if info.spec.mesh is not None or name not in holders or holders[name] is holders.get(source):
        raise MismatchError(
            f"The model ties {name!r} to {source!r}, but the checkpoint has different values for "
            "them, and a sharded weight cannot be untied. Before you shard the model, call "
            "load(model, checkpoint, defer=True), or from_pretrained in the block."
        )
    undo.callback(declared_ties(model).__setitem__, name, declared_ties(model).pop(name))
    undo.callback(setattr, holders[name], leaf, tied)
    if info.recipe is None:
        own = torch.nn.Parameter(tied.detach().clone(), tied.requires_grad)
        setattr(holders[name], leaf, own)
        return
    with hyperinit.init_empty_weights(backend="torch"):
        own = torch.nn.Parameter(torch.empty(tied.shape, dtype=tied.dtype), tied.requires_grad)
        setattr(holders[name], leaf, own)

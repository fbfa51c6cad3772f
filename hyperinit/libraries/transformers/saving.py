"""A checkpoint's tensors as ``save_pretrained`` would write them, for ``convert --like``."""

from __future__ import annotations

import inspect
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from transformers import modeling_utils

from hyperinit.api.library_rules import library_rules
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.loading.combining import same_values
from hyperinit.checkpoint.loading.prefixes import bridge
from hyperinit.checkpoint.stored.tensors import StoredTensor, recipe_of
from hyperinit.core.dtypes import DType
from hyperinit.core.errors import MismatchError, listing
from hyperinit.core.filling.targets import Target, find_targets
from hyperinit.libraries.transformers.configuration import described_model
from hyperinit.libraries.transformers.library import Transformers
from hyperinit.plugins.registry import registry


class Saved(NamedTuple):
    tensors: dict[str, StoredTensor]  # in the order that decides the shards
    parameters: int
    max_shard_size: str
    storages: dict[str, tuple[int, int]]  # by name: which storage, and how many elements it has
    in_float32: set[str]  # what ``from_pretrained`` would not narrow to the dtype that was given


def as_saved(
    folder: CheckpointPath, tensors: Mapping[str, StoredTensor], dtype: DType | None = None
) -> Saved:
    """For the model that a folder describes. The tensors have its names, or those of its files."""
    model, known = described_model(folder), registry().backends["torch"]

    def find() -> list[Target]:
        return [each for each in find_targets(known.adapter(), model) if each.info.persistent]

    with library_rules(known, model, find(), dict(tensors), None, find) as translated:
        stored = {key: t for key, t in translated.entries.items() if isinstance(t, StoredTensor)}
        found = bridge({name: t for t in translated.targets for name in t.names}, stored)
        copies = {name: stored[key] for name, key in found.pairs.items()}
        problems = list(_problems(translated.targets, translated.optional, copies))
        if surplus := sorted(stored.keys() - found.pairs.values()):
            problems.append(f"The model has no tensor for {listing(surplus)}.")
        if found.rivals:
            problems.append("Its names fit the model's under several prefixes.")
        if problems:
            lines = "".join(f"\n- {problem}" for problem in problems[:20])
            raise MismatchError(f"The checkpoint does not fit the model of {folder}:{lines}")

    kept, ties = {}, modeling_utils._get_tied_weight_keys(model)
    for target in translated.targets:
        tensor = next((copies[name] for name in target.names if name in copies), None)
        name = min(target.names, key=lambda each: any(re.search(tie, each) for tie in ties))
        if tensor is not None and name not in (model._keys_to_ignore_on_save or ()):
            kept[name] = tensor
    ordered = {name: kept[name] for name in model.state_dict() if name in kept}
    size = inspect.signature(model.save_pretrained).parameters["max_shard_size"].default
    library = Transformers()
    wide = set(() if dtype is None else library._kept_in_float32(model, list(ordered), dtype))
    views = _meta_state_as_saved(model, ordered, wide)
    in_float32 = {name for name, view in views.items() if view.dtype == torch.float32}
    files = library.to_files(model, ordered)
    return Saved(files, model.num_parameters(), size, _storages(views), in_float32)


def _meta_state_as_saved(
    model: Any, names: Collection[str], wide: Collection[str]
) -> dict[str, torch.Tensor]:
    """Under the files' names. Only what comes from the ``wide`` tensors is in float32."""
    state = model.state_dict()
    state = {n: state[n].to(torch.float32 if n in wide else torch.bfloat16) for n in names}
    revert = getattr(modeling_utils, "revert_weight_conversion", None)
    return dict(revert(model, state)) if revert else state


def _storages(views: Mapping[str, torch.Tensor]) -> dict[str, tuple[int, int]]:
    """Experts come out as views of one storage, which ``save_pretrained`` keeps in one shard."""
    storages = {name: view.untyped_storage() for name, view in views.items()}
    return {
        name: (id(storage), storage.nbytes() // views[name].element_size())
        for name, storage in storages.items()
    }


def _problems(
    targets: Sequence[Target], optional: set[Target], copies: Mapping[str, StoredTensor]
) -> Iterator[str]:
    lacking = []
    for target in targets:
        names = [name for name in target.names if name in copies]
        if not names and target not in optional:
            lacking.append(target.name)
        for name in names:
            tensor, shape = copies[name], target.spec.shape
            if tensor.shape != shape:
                yield f"{name!r} has shape {shape} in the model, and {tensor.shape} here."
            elif not same_values(recipe_of(copies[names[0]]), recipe_of(tensor)):
                yield f"The model ties {names[0]!r} and {name!r}, which have different values."
    if lacking:
        yield f"It lacks {listing(lacking)}."

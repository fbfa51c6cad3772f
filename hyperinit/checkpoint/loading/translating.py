"""Finds the libraries' models inside a model, and applies their rules to a checkpoint."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from hyperinit.checkpoint.loading.fitting import Entry
from hyperinit.checkpoint.loading.library import Library, folder_of
from hyperinit.checkpoint.loading.prefixes import aliases_of, bridge
from hyperinit.checkpoint.stored.tensors import StoredTensor, with_saver
from hyperinit.core.errors import MismatchError
from hyperinit.core.filling.backend import TensorInfo
from hyperinit.core.filling.targets import Target

_log = logging.getLogger(__name__)


@dataclass
class LibraryModel:
    """One library's model, and its tensors by the names that the library knows them by."""

    library: Library
    model: Any
    prefix: str  # what stands before those names in the whole model
    targets: dict[str, Target]
    wanted: dict[str, TensorInfo]


@dataclass
class Translation:
    """What one library's rules would do to the keys that begin with ``prefix``."""

    source: LibraryModel
    prefix: str
    removed: set[str]
    added: dict[str, StoredTensor]
    optional: set[Target]  # The library's loader does without them.
    supplied: int  # how many of the model's tensors the checkpoint then holds
    used: set[str]  # the keys that it changes, or that fit as they are

    def __str__(self) -> str:
        library, model = type(self.source.library).__name__, type(self.source.model).__name__
        return (
            f"The rules of {library} for the {model} at {self.source.prefix!r} turn "
            f"{len(self.removed)} keys under {self.prefix!r} into {len(self.added)} tensors."
        )

    def is_preempted_by(self, other: Translation) -> bool:
        """Two libraries may own one model, and then each takes what the other leaves as it is."""
        if self.source.prefix == other.source.prefix:
            return not self.removed.isdisjoint(other.removed)
        return not self.used.isdisjoint(other.used)

    def applied_to(self, entries: Mapping[str, Entry]) -> dict[str, Entry]:
        return {key: each for key, each in entries.items() if key not in self.removed} | self.added

    def moved_to_the_model(self, entries: Mapping[str, Entry]) -> Translation:
        """With the model's own prefix, for a whole model whose names would mislead `bridge`."""
        prefix, tensors = self.source.prefix, self.tensors_in(self.applied_to(entries))
        names = [name for name in tensors if name in self.source.targets]
        removed = self.removed | {self.prefix + name for name in names}
        added = {key: each for key, each in self.added.items() if key not in removed}
        added |= {prefix + name: tensors[name] for name in names}
        return replace(self, prefix=prefix, removed=removed, added=added)

    def tensors_in(self, entries: Mapping[str, Entry]) -> dict[str, StoredTensor]:
        return _under(self.prefix, entries)


def library_models(
    libraries: Sequence[Library],
    layers: Sequence[tuple[str, Any]],
    targets: Sequence[Target],
    entries: Mapping[str, Entry],
) -> Iterator[LibraryModel]:
    """``layers`` has parents before their children, each with the prefix of its tensors' names."""
    for library in libraries:
        found: list[str] = []
        for prefix, layer in layers:
            if not prefix.startswith(tuple(found)) and library.owns(layer):
                found.append(prefix)
                yield _placed(library, layer, prefix, targets)
        if not found and (folder := folder_of(_under("", entries).values())):
            whole = library._whole_model([layer for _, layer in layers], folder)
            if whole is not None:
                yield _with_tensors(library, whole, "", _named(targets))


def _placed(library: Library, model: Any, prefix: str, targets: Sequence[Target]) -> LibraryModel:
    """``rename`` may give the model another prefix, and its layers other numbers."""
    inside = [each for each in _named(targets) if each[2].name.startswith(prefix)]
    prefixes: Counter[str] = Counter()
    for name, _, info in inside:
        depth = info.name.count(".") - prefix.count(".") + 1
        prefixes[".".join([*name.split(".")[:-depth], ""])] += 1
    return _with_tensors(
        library, model, max(prefixes, key=prefixes.__getitem__, default=""), inside
    )


def _named(targets: Sequence[Target]) -> list[tuple[str, Target, TensorInfo]]:
    """Two wrappers around one layer may give their tensors one name. Those go by their aliases."""
    uses = Counter(name for target in targets for name in set(target.names))
    return [
        ([*aliases_of(info, name), name][0] if uses[name] > 1 else name, target, info)
        for target in targets
        for info, name in zip(target.infos, target.names, strict=True)
    ]


def _with_tensors(
    library: Library, model: Any, prefix: str, named: Iterable[tuple[str, Target, TensorInfo]]
) -> LibraryModel:
    found = LibraryModel(library, model, prefix, {}, {})
    for name, target, info in named:
        if name.startswith(prefix):
            found.targets[name[len(prefix) :]] = target
            as_planned = info if info.spec is target.spec else replace(info, spec=target.spec)
            found.wanted[name[len(prefix) :]] = as_planned
    return found


def translate(
    models: Iterable[LibraryModel],
    targets: Sequence[Target],
    entries: dict[str, Entry],
    backend: str,
) -> tuple[dict[str, Entry], list[Translation]]:
    """The entries after the libraries' rules, and the translations that were applied.

    One model's rules may happen to fit another's checkpoint. So the translation that supplies the
    most goes first, and none is applied that leaves fewer of the whole model's tensors matched.
    """
    names = {name: target for name, target, _ in _named(targets)}
    aliases = {
        alias: target
        for target in targets
        for info, name in zip(target.infos, target.names, strict=True)
        for alias in aliases_of(info, name)
    }

    def matched(keys: Collection[str]) -> int:
        spellings = filter(None, (names, aliases))
        return max(len({each[name] for name in bridge(each, keys).pairs}) for each in spellings)

    offers = [offer for model in models if (offer := _best(model, names, entries, backend))]
    applied: list[Translation] = []
    for offer in sorted(offers, key=lambda each: -each.supplied):
        if any(offer.is_preempted_by(earlier) for earlier in applied):
            continue
        rivals = [each for each in offers if each.source.prefix != offer.source.prefix]
        alone = all(rival.supplied != offer.supplied for rival in rivals)
        if alone and not offer.prefix.endswith(offer.source.prefix):
            moved = offer.moved_to_the_model(entries)
            offer = max(offer, moved, key=lambda each: matched(each.applied_to(entries)))
        changed = offer.applied_to(entries)
        if changed.keys() == entries.keys() or matched(changed) >= matched(entries):
            entries = changed
            applied.append(offer)
            _log.debug("%s", offer)
    return entries, applied


def _best(
    model: LibraryModel, names: Collection[str], entries: Mapping[str, Entry], backend: str
) -> Translation | None:
    """The files are the library's own, or the whole model's, or those under one more prefix."""
    paths = accumulate((f"{each}." for each in next(iter(entries), "").split(".")), initial="")
    outer = [path for path in paths if all(key.startswith(path) for key in entries)]
    others = set(names) - {model.prefix + name for name in model.targets}
    offered = {key: entry for key, entry in entries.items() if key not in others}
    needed = len({target for target in model.targets.values() if target.info.persistent})
    best, errors = None, []
    for prefix in dict.fromkeys(each for start in outer for each in (start + model.prefix, start)):
        tensors = _under(prefix, offered if prefix.endswith(model.prefix) else entries)
        try:
            offer = _translation(model, prefix, tensors, backend) if tensors else None
        except MismatchError as error:  # The prefix may be the wrong one.
            errors.append(error)
            continue
        if offer and offer.supplied > (best.supplied if best else 0):
            best = offer
            if best.supplied >= needed or len(best.used) == len(entries):
                break
    if errors and best is None:
        raise errors[0]
    return best


def _translation(
    model: LibraryModel, prefix: str, tensors: dict[str, StoredTensor], backend: str
) -> Translation:
    result = model.library.to_model(model.model, dict(tensors), model.wanted)
    given = set(map(id, tensors.values()))
    added = {
        prefix + name: tensor if id(tensor) in given else with_saver(tensor, backend)
        for name, tensor in result.items()
        if tensor is not None and tensor is not tensors.get(name)
    }
    removed = {prefix + key for key, tensor in tensors.items() if result.get(key) is not tensor}
    present = {name for name, tensor in result.items() if tensor is not None}
    supplied = {model.targets[name] for name in present & model.targets.keys()}
    optional = {model.targets[name] for name in (result.keys() - present) & model.targets.keys()}
    used = removed | {prefix + key for key in tensors if key in model.targets}
    return Translation(model, prefix, removed, added, optional, len(supplied), used)


def _under(prefix: str, entries: Mapping[str, Entry]) -> dict[str, StoredTensor]:
    """No library saves the parts of tensor-parallel files, so those are left as they are."""
    return {
        key[len(prefix) :]: entry
        for key, entry in entries.items()
        if key.startswith(prefix) and isinstance(entry, StoredTensor)
    }

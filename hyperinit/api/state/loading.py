"""Pairs a state with a checkpoint, checks every part, and only then writes them."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from hyperinit.api.materializing import materialize
from hyperinit.api.model_loading import LoadOptions, prepare_load
from hyperinit.api.state.loose import LOOSE
from hyperinit.api.state.stored import Stored
from hyperinit.api.state.tree import Plain, Tree, hand_over, is_stateful, joined
from hyperinit.checkpoint.loading.policies import Policy
from hyperinit.checkpoint.loading.prefixes import aliases_of
from hyperinit.checkpoint.loading.report import LoadReport
from hyperinit.checkpoint.stored.tensors import StoredTensor
from hyperinit.core.errors import CheckpointError, MismatchError, UsageError, listing, warn
from hyperinit.core.filling.backend import TensorInfo
from hyperinit.core.names import Rename, renamed
from hyperinit.core.recipes.kinds import Values
from hyperinit.plugins import choice
from hyperinit.plugins.registry import registry

_UNUSABLE = object()  # a stored value whose problem has been noted


def is_state(thing: object) -> bool:
    is_container = isinstance(thing, Mapping | list | tuple) or is_stateful(thing)
    return is_container and choice.find_owner(thing) is None


def load_state(
    state: object, checkpoint: str | os.PathLike[str] | Mapping[str, Any], options: LoadOptions
) -> LoadReport:
    tree = Tree()
    tree.add("", state)
    loader = _Loader(tree, Stored.of(checkpoint), options)
    loader.check()
    return loader.write()


class _Within(Policy):
    """A policy for a model's names, whose patterns speak of the state's."""

    def __init__(self, policy: Policy, prefix: str) -> None:
        vars(self).update(vars(policy))
        self._prefix = prefix

    def of(self, names: Sequence[str]) -> str:
        return super().of([joined(self._prefix, name) for name in names])


def _within(options: LoadOptions, prefix: str) -> LoadOptions:
    old = options.policies
    missing, mismatched = _Within(old.missing, prefix), _Within(old.mismatched, prefix)
    return replace(options, policies=replace(old, missing=missing, mismatched=mismatched))


def _initialize(model: object, options: LoadOptions) -> None:
    shared = ("seed", "device", "dtype", "plan", "rename", "progress")
    if not options.defer:
        materialize(model, **{name: getattr(options, name) for name in shared})


def _spellings(info: TensorInfo, rename: Rename) -> list[str]:
    """Aliases come first, since two wrappers around one layer may give their tensors one name."""
    name = renamed(info.name, rename)
    aliases = [*(info.aliases if name == info.name else ()), *aliases_of(info, name)]
    return [*aliases, *(alias.removeprefix("module.") for alias in aliases), name]


class _Loader:
    def __init__(self, tree: Tree, stored: Stored, options: LoadOptions) -> None:
        self.tree, self.stored, self.options = tree, stored, options
        self.report = LoadReport()
        self.problems: list[str] = []
        self.lacking: list[str] = []
        self.claimed: set[str] = set()  # of the checkpoint's names
        self.names: dict[int, list[str]] = {}  # of the models' tensors, by their ids
        self.loads: list[tuple[str, Callable[[], LoadReport]]] = []  # each with its prefix
        self.assignments: list[Callable[[], None]] = []
        self.handovers: list[Callable[[], None]] = []  # of loaded states, to their objects

    def check(self) -> None:
        for name, model in self.tree.models.items():
            self._check_model(name, model)
        while self.tree.stateful:  # An object's state may hold more of them.
            name = next(iter(self.tree.stateful))
            self._open(name, self.tree.stateful.pop(name))
        self._check_tensors()
        for name, leaf in self.tree.plain.items():
            self._check_plain(name, leaf)
        self._conclude()

    def write(self) -> LoadReport:
        for prefix, load in self.loads:
            for field, value in vars(load()).items():
                if isinstance(value, list):
                    value = [joined(prefix, name) for name in value]
                vars(self.report)[field] += value
        for call in [*self.assignments, *self.handovers]:
            call()
        return self.report

    def _key(self, name: str) -> str:
        """Where a state has models, ``rename`` speaks of their tensors."""
        return name if self.tree.models else renamed(name, self.options.rename)

    def _check_model(self, name: str, model: object) -> None:
        known, earlier = choice.owner_of(model, "model"), set(self.names)
        own: dict[str, None] = {}  # every spelling of the names of its own tensors
        saved = []
        for info in known.adapter().describe(model):
            spellings = _spellings(info, self.options.rename)
            self.names.setdefault(id(info.tensor), []).extend(spellings)
            if id(info.tensor) not in earlier:
                own.update(dict.fromkeys(spellings))
                saved += [info.name] if info.persistent else []
        prefix, keys = joined(name, ""), list(self.stored.below(name))
        # MindSpore's files do not nest: all of their names are at the top.
        flat = [key for key in own if key in self.stored.tensors and key not in self.claimed]
        if len(flat) > len(keys):
            prefix, keys = "", flat
        self.claimed.update(prefix + key for key in keys)
        if any(prefix + key in self.stored.tensors for key in keys):
            part, within = self.stored.part(prefix, keys)
            options = _within(self.options, name)
            self._prepare(name, known, model, part, options, without=earlier, within=within)
        elif "init" in [self._note_missing(joined(name, each)) for each in saved]:
            self.assignments.append(partial(_initialize, model, self.options))

    def _open(self, name: str, stateful: Any) -> None:
        """Add an object's state to the tree."""
        stored = self.stored.below(self._key(name))
        backends = (known.adapter() for known in registry().backends.values() if known.imported)
        try:
            stand_ins = (each._optimizer_state(stateful, stored, self.names) for each in backends)
            stand_in = next(filter(None, stand_ins), None)
        except MismatchError as error:
            self.problems.append(f"{name!r} {error}" if name else f"The optimizer {error}")
            self.claimed.update(joined(self._key(name), each) for each in stored)
            return
        if stand_in and self.tree.models and (self.options.plan or self.options.defer):
            raise UsageError(
                "An optimizer's state takes the layout of the weights, which plan= and defer=True "
                "leave open. Load the model first, and then the rest of the state."
            )
        owner = stand_in or stateful
        holder = [owner.state_dict()]  # The state may be one plain value, which gets replaced.
        self.tree.add(name, holder[0], partial(holder.__setitem__, 0))
        self.handovers.append(lambda: hand_over(owner, holder[0]))

    def _check_tensors(self) -> None:
        tensors, entries = {}, {}
        for name, tensor in self.tree.tensors.items():
            key = self._key(name)
            self.claimed.add(key)
            if key in self.stored.tensors:
                entries[name] = self.stored.tensors[key]
            elif key not in self.stored.plain:
                self._note_missing(name)
            elif isinstance(number := self._read(name, key), int | float):
                entries[name] = StoredTensor(Values(np.asarray(number)))
            elif number is not _UNUSABLE:
                self._note_mismatched(name, "is a tensor, and the checkpoint's is not.")
            if name in entries:
                tensors[name] = tensor
        options = replace(self.options, rename=None, defer=False)
        if self.tree.models:
            options = replace(options, device=None, dtype=None, plan=None)
        if tensors:
            self._prepare("", LOOSE, tensors, entries, options)

    def _prepare(self, prefix: str, *args: Any, **kwargs: Any) -> None:
        """`prepare_load`, whose problems join those of the other parts."""
        try:
            load = prepare_load(*args, **kwargs)
        except MismatchError as error:
            heading, *lines = str(error).split("\n- ")
            self.problems += [f"In {prefix!r}: {n}" if prefix else n for n in lines or [heading]]
        else:
            self.loads.append((prefix, load))

    def _check_plain(self, name: str, leaf: Plain) -> None:
        key = self._key(name)
        self.claimed.add(key)
        if key in self.stored.plain or key in self.stored.tensors:
            value = self._read(name, key)
            if value is _UNUSABLE:
                return
            if leaf.put is None or self.options.add:
                why = "mode='add' cannot add to" if leaf.put else "its container is read-only, and"
                raise UsageError(f"{name!r} cannot be loaded: {why} it is no tensor.")
            self.assignments.append(partial(leaf.put, value))
            self.report.loaded.append(name)
        elif key in self.stored.containers:
            below = self.stored.below(key)
            self.claimed.update(joined(key, each) for each in below)
            self._note_mismatched(
                name,
                f"is {leaf.value!r}, and has no place for the checkpoint's {listing(below, 3)}. "
                "A new optimizer's state_dict() is empty: put the optimizer itself into the state.",
            )
        elif not (isinstance(leaf.value, Mapping) and not leaf.value):  # Writers drop empty ones.
            self._note_missing(name)

    def _read(self, name: str, key: str) -> Any:
        """The plain value. MindSpore stores a number as a tensor."""
        if key in self.stored.plain:
            try:
                return self.stored.plain[key]()
            except CheckpointError as error:
                self._note_mismatched(name, f"cannot be read. {error}")
                return _UNUSABLE
        tensor = self.stored.tensors[key]
        if isinstance(tensor, StoredTensor) and tensor.shape in ((), (1,)):
            return np.asarray(tensor).item()
        self._note_mismatched(name, "is a plain value, and the checkpoint's is a tensor.")
        return _UNUSABLE

    def _note_missing(self, name: str) -> str:
        """Returns the policy for it."""
        self.report.missing.append(name)
        policy = self.options.policies.missing.of([name])
        if policy == "error":
            self.lacking.append(name)
        elif policy == "init":
            self.report.initialized.append(name)
        return policy

    def _note_mismatched(self, name: str, why: str) -> None:
        self.report.mismatched.append(name)
        if self.options.policies.mismatched.of([name]) == "init":
            self.report.initialized.append(name)
        else:
            self.problems.append(f"{name or 'The state'!r} {why}")

    def _conclude(self) -> None:
        names = (*self.stored.tensors, *self.stored.plain)
        self.report.unexpected = unexpected = [name for name in names if name not in self.claimed]
        policy = self.options.policies.unexpected
        surplus = f"The state has no place for the checkpoint's {listing(unexpected)}."
        if self.lacking:
            self.problems.append(
                f"The checkpoint lacks {listing(self.lacking)}. If it was saved without them, "
                "name them in missing={pattern: 'skip'}."
            )
        if unexpected and (policy == "error" or self.lacking):
            self.problems.append(surplus)
        if self.problems:
            lines = "".join(f"\n- {problem}" for problem in self.problems)
            raise MismatchError(
                f"The checkpoint does not fit the state, which is unchanged:{lines}"
            )
        if unexpected and policy == "warn":
            warn(f"{surplus} Pass unexpected='ignore' if that is meant.")

"""Finds the keys under which a checkpoint holds each tensor of a model."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hyperinit.checkpoint.loading.conventions import BATCH_COUNTER, Conventions, convention
from hyperinit.checkpoint.loading.prefixes import Bridge, Prefixes, aliases_of, bridge
from hyperinit.core.errors import MismatchError, listing, warn
from hyperinit.core.filling.targets import Target

_OLD_LEAVES = {"weight": "gamma", "bias": "beta"}
_DEFAULT_ADAPTER = re.compile(r"(\.lora_\w+)\.default\b")  # PEFT saves it without its name.
_TRAINING_STATE = re.compile(r"optim\w*|\w*scheduler\w*|\w*scaler|\w*rng\w*|epoch|\w*step")


class Copy(NamedTuple):
    """A key that holds a tensor, and the role that the tensor has under that name."""

    key: str
    role: str | None
    borrowed: bool = False  # The name is that of a layer which no longer holds the tensor.


@dataclass
class Matches:
    copies: dict[Target, list[Copy]]
    unexpected: list[str]
    prefixes: Prefixes


@dataclass
class _Holder:
    """One name of a tensor, in each way that a checkpoint may spell it, the likeliest first."""

    target: Target
    role: str | None
    spellings: list[str]
    borrowed: bool = False
    spare: bool = False  # It counts only if no other name of the tensor is stored.


def match_names(
    targets: Sequence[Target],
    keys: Collection[str],
    own: Conventions,
    savers: Sequence[Conventions],
    *,
    prefer_aliases: bool = False,
) -> Matches:
    """Pair by paths, or by aliases if that finds more. ``prefer_aliases`` decides a draw."""
    attempts = []
    has_aliases = any(info.aliases for target in targets for info in target.infos)
    for aliased in (prefer_aliases, not prefer_aliases) if has_aliases else (False,):
        holders = _holders(targets, own, savers, aliased)
        found = bridge({name: each.target for each in holders for name in each.spellings}, keys)
        attempts.append((_copies(holders, found), found))
    copies, found = max(attempts, key=lambda each: (len(each[0]), not each[1].rivals))
    if found.rivals:
        raise _ambiguity([found.prefixes, *found.rivals])
    if prefer_aliases and has_aliases:
        _warn_if_crossed(*(each for each, _ in attempts))
    _warn_if_undone(found.prefixes, copies)
    return Matches(copies, _unexpected(keys, copies, own), found.prefixes)


def _warn_if_crossed(by_alias: dict[Target, list[Copy]], by_path: dict[Target, list[Copy]]) -> None:
    """One tensor's alias may be another's path, and then a file does not tell which it means."""
    if len(by_alias) != len(by_path):
        return
    owners = {copy.key: target for target, copies in by_path.items() for copy in copies}
    keys = [c.key for t, each in by_alias.items() for c in each if owners.get(c.key, t) is not t]
    if keys:
        warn(
            f"{listing(keys)} are the names of some tensors and the paths of others. They are "
            "taken for names, as the framework's loader does. If they are paths, pass rename={}."
        )


def _warn_if_undone(prefixes: Prefixes, matched: Collection[Target]) -> None:
    """A bridge may drop the very prefix with which ``rename`` meant to choose among weights."""
    if prefixes.model and all(each.name == prefixes.model + each.info.name for each in matched):
        warn(
            f"rename puts {prefixes.model!r} before the model's names, but the checkpoint has "
            "those names only without it, and they are loaded. Check that these are the weights "
            "that you mean."
        )


def _holders(
    targets: Sequence[Target], own: Conventions, savers: Sequence[Conventions], aliased: bool
) -> list[_Holder]:
    holders = []
    for target in targets:
        for info, name in zip(target.infos, target.names, strict=True):
            aliases = aliases_of(info, name) if aliased else []
            spellings = [*aliases, *_spellings(name, info.role, own, savers)]
            holders.append(_Holder(target, info.role, spellings))
    owners = {holder.spellings[0]: holder.target for holder in holders}
    claims: dict[str, set[Target]] = {}
    for holder in holders:
        for spelling in holder.spellings:
            claims.setdefault(spelling, set()).add(holder.target)
    for holder in holders:
        holder.spellings = [
            spelling
            for spelling in holder.spellings
            if owners.get(spelling) is holder.target or len(claims[spelling]) == 1
        ]
    return [*_former_holders(targets, own, savers), *holders]


def _former_holders(
    targets: Sequence[Target], own: Conventions, savers: Sequence[Conventions]
) -> Iterator[_Holder]:
    """Layers that shared a tensor when it was built: deleted since, or untied by an engine."""
    current = {name: target for target in targets for name in target.names}
    for target in targets:
        role = target.info.role
        for name in target.tied_names()[len(target.names) :]:
            other = current.get(name)
            if other is None or other.info.origin is target.info.origin:
                # Its kind of layer is not known, so any kind's leaf will do.
                kinds = [role, "embedding.weight"] if role == "linear.weight" else [role]
                spellings = [s for kind in kinds for s in _spellings(name, kind, own, savers)]
                yield _Holder(target, role, spellings, borrowed=True, spare=other is not None)


def _spellings(
    name: str, role: str | None, own: Conventions, savers: Sequence[Conventions]
) -> list[str]:
    parent, dot, leaf = name.rpartition(".")
    leaves = [leaf]
    if role and leaf in convention(own, role).leaves:
        leaves += [each for table in (*savers, own) for each in convention(table, role).leaves]
    if role is None or "norm." in role:
        leaves += [_OLD_LEAVES[each] for each in leaves if each in _OLD_LEAVES]
    spellings = [parent + dot + each for each in leaves]
    return list(dict.fromkeys([*spellings, _DEFAULT_ADAPTER.sub(r"\1", name)]))


def _copies(holders: Sequence[_Holder], found: Bridge) -> dict[Target, list[Copy]]:
    copies: dict[Target, dict[str, Copy]] = {}
    for holder in sorted(holders, key=lambda each: (each.spare, each.borrowed)):
        key = next((found.pairs[s] for s in holder.spellings if s in found.pairs), None)
        if key is not None and not (holder.spare and holder.target in copies):
            copy = Copy(key, holder.role, holder.borrowed)
            copies.setdefault(holder.target, {}).setdefault(key, copy)
    return {target: list(by_key.values()) for target, by_key in copies.items()}


def _unexpected(
    keys: Collection[str], copies: dict[Target, list[Copy]], own: Conventions
) -> list[str]:
    used = [copy for each in copies.values() for copy in each]
    expected = {copy.key for copy in used}
    for key, role, _ in used:
        if role and not convention(own, f"{role.partition('.')[0]}.{BATCH_COUNTER}").leaves:
            parent, dot, _ = key.rpartition(".")
            expected.add(parent + dot + BATCH_COUNTER)
    # A training checkpoint whose nesting was flattened into the names.
    contained = {copy.key.partition(".")[0] for copy in used} <= {"model", "state_dict"}
    return [
        key
        for key in keys
        if key not in expected
        and not (contained and _TRAINING_STATE.fullmatch(key.partition(".")[0]))
    ]


def _ambiguity(choices: Sequence[Prefixes]) -> MismatchError:
    renames = [{each.model.rstrip("."): each.stored.rstrip(".")} for each in choices]
    stored = listing(dict.fromkeys(each.stored for each in choices))
    model = listing(dict.fromkeys(each.model for each in choices))
    return MismatchError(
        f"The names fit together in several ways: the checkpoint's under {stored} with the "
        f"model's under {model}. Say which is meant, as in rename={renames[0]}, or load a "
        "dictionary that holds only the tensors that you want."
    )

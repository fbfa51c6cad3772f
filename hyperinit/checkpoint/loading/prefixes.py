"""Pairs a model's names with a checkpoint's keys, across a prefix where that is no guess."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from hyperinit.core.filling.backend import TensorInfo

_ENGINES = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_WRAPPERS = {*_ENGINES, "module", "base_layer"}
# Keys under which training code keeps the weights. These may meet a prefix on the model's side.
_CONTAINER = re.compile(r"((model|state_dict|model_state_dict|module)\.){0,3}")

_Pairs: TypeAlias = dict[str, str]  # a key for each name


class Prefixes(NamedTuple):
    """Keys have ``stored`` where names have ``model``. Each is empty or ends in a dot."""

    stored: str = ""
    model: str = ""

    def extends(self, other: Prefixes) -> bool:
        return self.stored.startswith(other.stored) and self.model.startswith(other.model)


@dataclass
class Bridge:
    """A key for each name that has one. With ``rivals``, other pairings are as believable."""

    pairs: _Pairs
    prefixes: Prefixes = field(default_factory=Prefixes)
    rivals: list[Prefixes] = field(default_factory=list)


def bridge(names: Mapping[str, Hashable], keys: Collection[str]) -> Bridge:
    """Find the prefixes that pair the most tensors. ``names`` gives the tensor of each name."""
    unwrapped = _unwrapped(keys, _wrappers_in(keys) - _wrappers_in(names))
    as_they_are = {name: unwrapped[name] for name in names if name in unwrapped}
    if not _may_pair_more(names, as_they_are, unwrapped):
        return Bridge(as_they_are)
    found = _pairings(names, unwrapped)
    count = {each: len({names[name] for name in pairs}) for each, pairs in found.items()}
    # ``ema.`` does not stand for ``model.`` in a checkpoint that has both.
    heads = {prefix for key in unwrapped for prefix, _ in _splits(key)}
    choices = (p for p in found if p.model not in heads or _are_nested(p))
    best = max(choices, key=lambda p: (count[p], _is_container(p), -len(p.stored + p.model)))
    if best == Prefixes() or _is_chance(best, count[best], names, unwrapped):
        return Bridge(as_they_are)
    result = _with_the_rest(best, count[best], found, names)
    result.pairs = {name: unwrapped[key] for name, key in result.pairs.items()}
    return result


def without_engines(path: str) -> str:
    """Each way of saving keeps other ones of these segments, so they say nothing of a tensor."""
    return _without(_ENGINES, path)


def aliases_of(info: TensorInfo, name: str) -> list[str]:
    """A tensor's aliases under its ``name`` in the whole model, as far as they can follow it."""
    aliases = list(map(without_engines, info.aliases))
    if name == info.name:
        return aliases
    old, new, followed = info.name.split("."), name.split("."), []
    for alias in aliases if len(old) == len(new) else ():
        segments, left = alias.split("."), len(old)
        for place in reversed(range(len(segments))):
            if left and segments[place] == old[left - 1]:
                segments[place] = new[left := left - 1]
        if not left:
            followed.append(".".join(segments))
    return followed


def _without(segments: Collection[str], name: str) -> str:
    return ".".join(each for each in name.split(".") if each not in segments)


def _may_pair_more(names: Mapping[str, Hashable], pairs: _Pairs, keys: Collection[str]) -> bool:
    """No prefix helps a tensor unless some key ends as one of its names does."""
    paired = {names[name] for name in pairs}
    leaves = {name.rpartition(".")[2] for name in names if names[name] not in paired}
    return bool(leaves) and not leaves.isdisjoint(key.rpartition(".")[2] for key in keys)


def _wrappers_in(names: Collection[str]) -> set[str]:
    text = f".{'.'.join(names)}."
    return {wrapper for wrapper in _WRAPPERS if f".{wrapper}." in text}


def _unwrapped(keys: Collection[str], wrappers: set[str]) -> dict[str, str]:
    """Each key, by its form without wrappers. Keys that would then be alike stay as they are."""
    if not wrappers:
        return {key: key for key in keys}
    short = {key: _without(wrappers, key) for key in keys}
    uses = Counter(short.values())
    return {form if uses[form] == 1 else key: key for key, form in short.items()}


def _splits(name: str) -> Iterator[tuple[str, str]]:
    yield "", name
    for dot in re.finditer(r"\.", name):
        yield name[: dot.end()], name[dot.end() :]


def _pairings(names: Collection[str], keys: Collection[str]) -> dict[Prefixes, _Pairs]:
    """What each choice of prefixes would pair, in one pass over each side."""
    by_ending: dict[str, list[str]] = defaultdict(list)
    for name in names:
        for prefix, ending in _splits(name):
            if prefix:
                by_ending[ending].append(prefix)
    found: dict[Prefixes, _Pairs] = defaultdict(dict, {Prefixes(): {}})
    for key in keys:
        for stored, ending in _splits(key):
            if ending in names:
                found[Prefixes(stored)][ending] = key
            if _CONTAINER.fullmatch(stored):
                for model in by_ending.get(ending, ()):
                    found[Prefixes(stored, model)][model + ending] = key
    return found


def _are_nested(prefixes: Prefixes) -> bool:
    return prefixes.stored.startswith(prefixes.model) or prefixes.model.startswith(prefixes.stored)


def _is_container(prefixes: Prefixes) -> bool:
    return _CONTAINER.fullmatch(prefixes.stored) is not None


def _is_chance(
    prefixes: Prefixes, count: int, names: Mapping[str, Hashable], keys: Collection[str]
) -> bool:
    """Unrelated models share a few endings: a real prefix explains much of one side."""
    tensors = {tensor for name, tensor in names.items() if name.startswith(prefixes.model)}
    return 2 * count < min(len(tensors), sum(key.startswith(prefixes.stored) for key in keys))


def _with_the_rest(
    best: Prefixes, count: int, found: Mapping[Prefixes, _Pairs], names: Mapping[str, Hashable]
) -> Bridge:
    """Add the names that need no prefix, such as a head's, and look for rivals."""
    result = Bridge(dict(found[best]), best)
    used = set(result.pairs.values())
    settled = {(names[name], key) for name, key in result.pairs.items()}
    for other, pairs in found.items():
        outside = {
            name: key
            for name, key in pairs.items()
            if not Prefixes(key, name).extends(best) and (names[name], key) not in settled
        }
        if best.extends(other) and _is_container(other) and not other.model:
            if any(name in result.pairs or key in used for name, key in outside.items()):
                result.rivals.append(other)
            result.pairs.update(outside)
            used.update(outside.values())
        elif best.stored and _is_container(best) and not _is_container(other):
            continue  # An average of the weights, say, beside the model itself.
        elif 2 * len({names[name] for name in outside}) >= count:
            result.rivals.append(other)
    return result

"""What a layer's own loading code may ask for beside tensors: extra state, and plain values."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from hyperinit.checkpoint.formats.plain_values import module_versions, plain_values
from hyperinit.checkpoint.stored.contents import Checkpoint, Contents, contents_of
from hyperinit.checkpoint.stored.nesting import Keys, flatten, weights_in
from hyperinit.checkpoint.stored.tensors import StoredTensor

Plain: TypeAlias = Mapping[Keys, Callable[[], object]]

_EXTRA_STATE = "_extra_state"


@dataclass
class Extras:
    """Names are those of the weights: counted from the key that they are nested under."""

    values: dict[
        str, Callable[[], object]
    ]  # An extra state is one value, with stored tensors in it.
    versions: Mapping[str, Any]  # the ``_metadata`` of a ``state_dict``


def is_extra_state(name: str) -> bool:
    return _EXTRA_STATE in name.split(".")


def extras_of(
    checkpoint: Contents | Mapping[Any, Any],
    tensor_of: Callable[[Any], Any],
    wanted: Collection[str],
    within: tuple[Contents, str] | None = None,
) -> Extras:
    """``within`` has the contents that the checkpoint is a part of, and the prefix it lost."""
    source = contents_of(checkpoint) if isinstance(checkpoint, Checkpoint) else checkpoint
    if isinstance(source, Contents):
        whole, prefix = within or (source, "")
        root = _root(source.tensors, wanted)
        inside = {k: each for k, each in source.tensors.items() if is_extra_state(".".join(k))}
        found = _without(prefix, plain_values(whole))
        found |= {keys: partial(_as_is, each) for keys, each in inside.items()}
        stated = _without(prefix, module_versions(whole)).get(root)
        versions: Any = stated and stated()
    else:
        root = _root(flatten(source, "The mapping", tensor_of), wanted)
        found = dict(_values_in(source, tensor_of))
        holder: Any = source
        for key in root:
            holder = holder.get(key, {})
        versions = getattr(holder, "_metadata", None)
    beneath = {keys[len(root) :]: each for keys, each in found.items() if keys[: len(root)] == root}
    return Extras(_grouped(beneath), versions if isinstance(versions, Mapping) else {})


def _without(prefix: str, values: Plain) -> dict[Keys, Callable[[], object]]:
    """The values under a dotted prefix, which may end inside a key."""
    found = {}
    for keys, value in values.items():
        rest, left = list(keys), prefix
        while left and rest and left.startswith(f"{rest[0]}."):
            left = left[len(rest.pop(0)) + 1 :]
        if not left or (rest and rest[0].startswith(left)):
            found[(*(each.removeprefix(left) for each in rest[:1]), *rest[1:])] = value
    return found


def _as_is(value: object) -> object:
    return value


def _root(tensors: Collection[Keys], wanted: Collection[str]) -> Keys:
    """The keys that the weights are nested under."""
    for name, keys in weights_in({keys: keys for keys in tensors}, "", wanted).items():
        return next(keys[:n] for n in range(len(keys) + 1) if ".".join(keys[n:]) == name)
    return ()


def _values_in(
    mapping: Mapping[Any, Any], tensor_of: Callable[[Any], Any], above: Keys = ()
) -> Iterator[tuple[Keys, Callable[[], object]]]:
    for key, value in mapping.items():
        keys = (*above, str(key))
        if isinstance(value, Mapping) and not is_extra_state(str(key)) and len(keys) < 8:
            yield from _values_in(value, tensor_of, keys)
        elif is_extra_state(str(key)) or tensor_of(value) is None:
            yield keys, partial(_as_is, value)


def _grouped(leaves: Plain) -> dict[str, Callable[[], object]]:
    """Formats flatten an extra state as they do all containers. Here it becomes one value again."""
    groups: dict[str, dict[Keys, Callable[[], object]]] = {}
    for keys, leaf in leaves.items():
        at = next((n for n, key in enumerate(keys) if is_extra_state(key)), len(keys))
        name, _, rest = ".".join(keys[: at + 1]).partition(f"{_EXTRA_STATE}.")
        inner = (*(rest.split(".") if rest else ()), *keys[at + 1 :])
        groups.setdefault(name + _EXTRA_STATE * bool(rest), {})[inner] = leaf
    return {name: partial(_nested, group) for name, group in groups.items()}


class Flattened(dict[str, Any]):
    """A container from a file, whose keys became strings. It may have been a list or a tuple."""


def _nested(leaves: Plain) -> object:
    if () in leaves:
        return leaves[()]()
    children: dict[str, dict[Keys, Callable[[], object]]] = {}
    for keys, leaf in leaves.items():
        children.setdefault(keys[0], {})[keys[1:]] = leaf
    return Flattened({key: _nested(child) for key, child in children.items()})


def restored(value: Any, like: Callable[[], Any], read: Callable[[StoredTensor], Any]) -> Any:
    """A value with real tensors in it. ``like`` gives one with the right kinds of container."""
    if isinstance(value, StoredTensor):
        return read(value)
    if not isinstance(value, Flattened):
        return value

    def child(key: Any) -> Any:
        try:
            return like()[key]
        except (LookupError, TypeError):
            return None

    keys: list[Any] = list(value)
    is_sequence = False
    if all(key.isdigit() for key in keys):
        keys.sort(key=int)
        is_sequence = not isinstance(like(), Mapping) and keys == [*map(str, range(len(keys)))]
        if not (isinstance(like(), Mapping) and any(isinstance(key, str) for key in like())):
            keys = [*map(int, keys)]
    items = {key: restored(value[str(key)], partial(child, key), read) for key in keys}
    if not is_sequence:
        return items
    return tuple(items.values()) if isinstance(like(), tuple) else list(items.values())

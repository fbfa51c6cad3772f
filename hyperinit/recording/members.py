"""The walk over a model. Its order decides who owns a shared draw, so it can never change."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from hyperinit.recording.host import Host, Kind

_SCALARS = frozenset({bool, int, float, str, bytes, type(None)})
_CODE = (type, ModuleType, FunctionType, MethodType)
_EARLY_DEPTH = 3  # With `Host.attributes_first`, deeper tensors still come last.
_OBJECT_DEPTH = 2  # Beyond this lie loggers, trainers and the rest of the process.


class Place(NamedTuple):
    """A layer, and the prefix of its tensors' names without and with wrappers' segments."""

    layer: Any
    prefix: str = ""
    raw_prefix: str = ""


class Member(NamedTuple):
    """A tensor under one of its names."""

    place: Place
    leaf: str
    tensor: Any
    kind: Kind
    registered: bool = True  # False: the framework's own walks miss it, and so do checkpoints.

    @property
    def layer(self) -> Any:
        return self.place.layer

    @property
    def name(self) -> str:
        return self.place.prefix + self.leaf


def places(host: Host, start: Place, above: tuple[int, ...] = ()) -> Iterator[Place]:
    """A layer and those registered in it. A shared one appears under each of its names."""
    layer, prefix, raw = start
    above = (*above, id(layer))
    later = []
    for name, child in host.children(layer).items():
        if id(child) not in above:
            wrapped = host.is_wrapped(layer, name)
            place = Place(child, prefix if wrapped else f"{prefix}{name}.", f"{raw}{name}.")
            if wrapped and host.wrapped_first:
                yield from places(host, place, above)
            else:
                later.append(place)
    yield start
    for place in later:
        yield from places(host, place, above)


def walk(host: Host, model: Any) -> tuple[list[Place], list[Member]]:
    """A model's layers and tensors.

    Registered tensors come first, under each of their names. Then come the deferred ones that
    are merely held: by attributes, containers, helper objects, or layers that lie in containers.
    """
    layers = list(places(host, Place(model)))
    members: list[Member] = []
    for place in layers:
        members += own_members(host, place)
    seen = {id(member.tensor) for member in members} | {id(place.layer) for place in layers}
    waiting = deque(layers)
    while waiting:
        place = waiting.popleft()
        for leaf, value in _held(host, place.layer, seen):
            if isinstance(value, host.tensor_type):
                members.append(Member(place, leaf, value, "attribute", False))
                continue
            start = Place(value, f"{place.prefix}{leaf}.", f"{place.raw_prefix}{leaf}.")
            inner = list(places(host, start))
            if any(each.layer is model for each in inner):  # It only points back to a parent.
                continue
            for each in inner:
                if id(each.layer) not in seen or each.layer is value:
                    layers.append(each)
                    waiting.append(each)
                seen.add(id(each.layer))
                for name, tensor, kind in host.registered(each.layer):
                    if id(tensor) not in seen and host.is_deferred(tensor):
                        seen.add(id(tensor))
                        members.append(Member(each, name, tensor, kind, False))
    return layers, members


def own_members(host: Host, place: Place) -> list[Member]:
    """What a layer contributes before its children do."""
    found = [Member(place, *each) for each in host.registered(place.layer)]
    if host.attributes_first:
        seen = {id(member.tensor) for member in found}
        for name, value in host.attributes(place.layer):
            for leaf, tensor in _near(host, name, value, _EARLY_DEPTH):
                if id(tensor) not in seen:
                    seen.add(id(tensor))
                    found.append(Member(place, leaf, tensor, "attribute", False))
    return found


def _near(host: Host, name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple | dict):
        for key, item in _items(value) if depth else ():
            yield from _near(host, f"{name}.{key}", item, depth - 1)
    elif isinstance(value, host.tensor_type) and host.is_deferred(value):
        yield name, value


def _held(host: Host, layer: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The layers and deferred tensors that a layer holds without registering them."""
    stack = [(n, value, 0) for n, value in host.attributes(layer) if type(value) not in _SCALARS]
    stack.reverse()
    while stack:
        name, value, objects = stack.pop()
        if id(value) in seen:
            continue
        items: list[tuple[Any, Any]] = []
        if isinstance(value, list | tuple | dict):
            items = _items(value)
        elif isinstance(value, host.tensor_type):
            # An engine's helper object may keep the whole parameter that it has sharded.
            storage = host.storage_of(value) if objects else None
            if not host.is_deferred(value) or (objects and (not storage or storage.parameter)):
                continue
            yield name, value
        elif isinstance(value, host.layer_type):
            if objects:
                continue
            yield name, value
        elif objects < _OBJECT_DEPTH and not isinstance(value, _CODE):
            items, objects = _items(_fields(value)), objects + 1
        seen.add(id(value))
        stack += ((f"{name}.{key}", item, objects) for key, item in reversed(items))


def _fields(value: object) -> dict[str, Any]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))  # Proxies run no code of theirs.
    except AttributeError:
        return {}


def _items(container: Any) -> list[tuple[Any, Any]]:
    items = dict.items(container) if isinstance(container, dict) else enumerate(container)
    return [(key, item) for key, item in items if type(item) not in _SCALARS]

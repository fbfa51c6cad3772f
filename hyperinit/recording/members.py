"""The walk over a model. Its order decides who owns a shared draw, so it can never change."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeAlias

from hyperinit.recording.host import Host, Kind

_Attributes: TypeAlias = list[tuple[str, Any]]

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


def places(host: Host, start: Place) -> list[Place]:
    """A layer and those registered in it. A shared one appears under each of its names."""
    found: list[Place] = []
    _add_places(host, start, (), found)
    return found


def _add_places(host: Host, start: Place, above: tuple[int, ...], found: list[Place]) -> None:
    layer, prefix, raw = start
    later = []
    if children := host.children(layer):
        above = (*above, id(layer))
    for name, child in children.items():
        if id(child) not in above:
            wrapped = host.is_wrapped(layer, name)
            place = Place(child, prefix if wrapped else f"{prefix}{name}.", f"{raw}{name}.")
            if wrapped and host.wrapped_first:
                _add_places(host, place, above, found)
            else:
                later.append(place)
    found.append(start)
    for place in later:
        _add_places(host, place, above, found)


def walk(host: Host, model: Any) -> tuple[list[Place], list[Member]]:
    """A model's layers and tensors.

    Registered tensors come first, under each of their names. Then come the deferred ones that
    are merely held: by attributes, containers, helper objects, or layers that lie in containers.
    """
    layers = places(host, Place(model))
    members: list[Member] = []
    waiting: deque[tuple[Place, _Attributes]] = deque()
    for place in layers:
        own = [Member(place, *each) for each in host.registered(place.layer)]
        if attributes := _attributes(host, place.layer):
            waiting.append((place, attributes))
            own += _early_members(host, place, attributes, own) if host.attributes_first else ()
        members += own
    seen = {id(member.tensor) for member in members} | {id(place.layer) for place in layers}
    while waiting:
        place, attributes = waiting.popleft()
        for leaf, value in _held(host, attributes, seen):
            if isinstance(value, host.tensor_type):
                members.append(Member(place, leaf, value, "attribute", False))
                continue
            start = Place(value, f"{place.prefix}{leaf}.", f"{place.raw_prefix}{leaf}.")
            inner = places(host, start)
            if any(each.layer is model for each in inner):  # It only points back to a parent.
                continue
            for each in inner:
                if id(each.layer) not in seen or each.layer is value:
                    layers.append(each)
                    waiting.append((each, _attributes(host, each.layer)))
                seen.add(id(each.layer))
                for name, tensor, kind in host.registered(each.layer):
                    if id(tensor) not in seen and host.is_deferred(tensor):
                        seen.add(id(tensor))
                        members.append(Member(each, name, tensor, kind, False))
    return layers, members


def _attributes(host: Host, layer: Any) -> _Attributes:
    """Those that can hold a tensor."""
    return [each for each in host.attributes(layer) if type(each[1]) not in _SCALARS]


def _early_members(
    host: Host, place: Place, attributes: _Attributes, registered: list[Member]
) -> list[Member]:
    """The attributes that a layer contributes before its children do."""
    found, seen = [], {id(member.tensor) for member in registered}
    for name, value in attributes:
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


def _held(host: Host, attributes: _Attributes, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The layers and deferred tensors that a layer holds without registering them."""
    stack = [(name, value, 0) for name, value in reversed(attributes)]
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

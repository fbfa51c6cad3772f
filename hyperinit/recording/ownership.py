"""Who owns each draw: decided when a block ends, and followed while the model changes."""

from __future__ import annotations

import copy
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from hyperinit.core.origins import Origin, assign_origins, renumbered
from hyperinit.recording.host import Host
from hyperinit.recording.members import Member, walk
from hyperinit.recording.records import Record


def trace(host: Host, root: Any, *, again: bool = False) -> None:
    """Tell each deferred tensor of a model what it is called now, and watch the model's layers.

    With ``again``, a model whose layers were renumbered keeps the names that it was built with,
    so that filling it can warn.
    """
    places, members = walk(host, root)
    records = _records(host, members)
    deferred = [(name, record, recipe) for name, record in records if (recipe := record.recipe)]
    if again and renumbered((name, record.origin) for name, record, _ in deferred):
        return
    origins = assign_origins(
        deferred,
        earlier={name: record.origin for name, record, _ in deferred},
        settled={name for name, record, _ in deferred if _root_of(record) is root},
    )
    reference = weakref.ref(root)
    for name, record in records:
        record.origin, record.root = origins.get(name), reference
    if deferred:
        layers = [place.layer for place in places]
        for layer in layers:
            _watch(host, layer, reference)
        host.traced(layers)


def _records(host: Host, members: Iterable[Member]) -> list[tuple[str, Record]]:
    found = ((m.name, host.record_of(m.layer, m.leaf, m.tensor)) for m in members)
    return [(name, record) for name, record in found if record]


def _root_of(record: Record) -> Any:
    return record.root() if record.root else None


class WatchedTable(OrderedDict[str, Any]):
    """A deferred layer's parameters, buffers or children. It notices what is put into it."""

    host: Host | None = None
    layer: weakref.ref[Any]
    root: weakref.ref[Any]
    plain: type[dict[str, Any]] = OrderedDict  # the class of the table that it stands in for

    def __setitem__(self, name: str, value: Any) -> None:
        host, replaced = self.host, self.get(name)
        layer, root = (self.layer(), self.root()) if host else (None, None)
        if host is None or layer is None or value is replaced:
            super().__setitem__(name, value)
            return
        recording = (block := host.blocks.current) and block.recording
        with host.unrecorded():
            before = _origin_of(host, layer, name, replaced)
            super().__setitem__(name, value)
            if isinstance(value, host.tensor_type):
                host.placed(layer, name, value, replaced)
            if recording:
                recording.note_change(self.root)
            elif root is not None and isinstance(value, host.layer_type):
                _note_late_layer(host, root, value, replaced)
            elif root is not None and _origin_of(host, layer, name, value) not in (None, before):
                trace(host, root, again=True)  # It is a tie.

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        items = [(name, copy.deepcopy(value, memo)) for name, value in self.items()]
        layer = memo.get(id(self.layer())) if self.host else None
        if self.host is None or layer is None:
            return self.plain(items)
        root = weakref.ref(memo.get(id(self.root()), layer))
        return _watched(self.plain(items), self.host, layer, root)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.plain, (), None, None, iter(self.items())


def _origin_of(host: Host, layer: Any, name: str, value: Any) -> Origin | None:
    record = host.record_of(layer, name, value) if isinstance(value, host.tensor_type) else None
    return record.origin if record else None


def _note_late_layer(host: Host, root: Any, layer: Any, replaced: Any) -> None:
    """Remember the names that a layer's tensors have, if it was shared or copied outside a block.

    Deleting its first holder afterwards makes a stage, but so does moving the layer, and a moved
    layer has always had the weights of its new name. Filling can only warn of the former.
    """

    def origins_in(part: Any) -> set[Origin | None]:
        members = walk(host, part)[1] if isinstance(part, host.layer_type) else []
        return {record.origin for _, record in _records(host, members)}

    arrived = origins_in(layer) - {None}
    if not arrived or not (arrived := arrived - origins_in(replaced)):  # It may be a wrapper.
        return
    names: dict[Origin, list[str]] = {}
    for name, record in _records(host, walk(host, root)[1]):
        if record.origin and record.origin in arrived:
            names.setdefault(record.origin, []).append(name)
            record.root = weakref.ref(root)
    for origin, now in names.items():
        if len(now) > max(len(origin.names), len(origin.late_names)):
            origin.late_names = now


def _watched(table: dict[str, Any], host: Host, layer: Any, root: weakref.ref[Any]) -> WatchedTable:
    if not isinstance(table, WatchedTable):
        plain, table = type(table), WatchedTable(table)
        table.plain = plain
    table.host, table.layer, table.root = host, weakref.ref(layer), root
    return table


def _watch(host: Host, layer: Any, root: weakref.ref[Any]) -> None:
    attributes = vars(layer)
    for name in host.tables(layer):
        if type(table := attributes.get(name)) in (dict, OrderedDict, WatchedTable):
            attributes[name] = _watched(table, host, layer, root)


def release(host: Host, layer: Any) -> None:
    """Make an ordinary layer of one that has been filled."""
    attributes = vars(layer)
    for name in host.tables(layer):
        if isinstance(table := attributes.get(name), WatchedTable):
            attributes[name] = table.plain(table)
    for _, tensor, _ in host.registered(layer):
        if storage := host.storage_of(tensor):
            storage.holder = None

"""Checks that a model is fit to train with."""

from __future__ import annotations

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from hyperinit.core.dtypes import Array, is_floating
from hyperinit.core.errors import HyperinitError, UsageError, WeightsError, listing, warn
from hyperinit.core.filling.backend import Backend
from hyperinit.core.filling.targets import Target, find_targets
from hyperinit.core.layout import boxes
from hyperinit.core.layout.specs import Partial
from hyperinit.core.names import Rename
from hyperinit.plugins import choice

_DEFERRED = "Still deferred"
_NOT_FINITE = "NaN or infinity"
_DIFFERENT = "Replicas differ"
_FAILED = "The check itself failed"
_ADVICE = {
    _DEFERRED: " Call materialize or load.",
    _DIFFERENT: " All ranks need the same seed and checkpoint. If they hold different layers "
    "under one name, pass rename=.",
}
# Each rank gathers these from its own batches.
_STATISTICS = (".running_mean", ".running_var", ".num_batches_tracked")
_SLAB_BYTES = 8 << 20
_FINGERPRINT = np.dtype([("shard", "<u8"), ("values", "<u8")])


@dataclass
class _Findings:
    """One rank's: names by fault, and for each shard its tensor's name and its values' digest."""

    faults: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    shards: dict[int, tuple[str, int]] = field(default_factory=dict)


def verify(model: object, *, rename: Rename = None) -> None:
    """Raise if a tensor is deferred, a parameter is not finite, or replicas differ.

    With a process group every rank must call it, and all get the same answer. Only digests travel.

    Args:
        model: A model, sharded or not.
        rename: As in `materialize`. Shards that have one name and one place count as replicas.
    """
    backend = choice.owner_of(model, "model").adapter()
    is_alone = len(backend._all_gather(b"") or ()) < 2
    found = _Findings()
    try:
        _inspect(backend, find_targets(backend, model, rename=rename), found, digests=not is_alone)
    except HyperinitError as error:
        if is_alone:
            raise
        found.faults[_FAILED].append(str(error))  # Raising now would leave the others waiting.
    by_rank = [found.faults] if is_alone else _compare(backend, found)
    if any(by_rank):
        raise WeightsError("\n- ".join(["The model is not sound:", *_in_words(by_rank)]))


def _inspect(
    backend: Backend, targets: Iterable[Target], found: _Findings, *, digests: bool
) -> None:
    unreadable: defaultdict[str, list[str]] = defaultdict(list)
    for target in targets:
        if target.deferred:
            found.faults[_DEFERRED].append(target.name)
            continue
        try:
            values = backend.read(target.info.tensor)
        except UsageError as error:
            unreadable[str(error)].append(target.name)
            continue
        if target.info.kind == "parameter" and not _is_finite(values):
            found.faults[_NOT_FINITE].append(target.name)
        if digests and _has_replicas(target):
            digest = _digest(each.reshape(-1).view(np.uint8).data for each in _slabs(values))
            for name in target.tied_names():  # Two stages of a pipeline may share one.
                place = repr((name, target.spec.shape, target.spans)).encode()
                found.shards[_digest([place])] = name, digest
    for cause, names in unreadable.items():
        warn(f"The values of {listing(names)} were not verified. {cause}")


def _has_replicas(target: Target) -> bool:
    is_statistic = (target.info.role or "").endswith(_STATISTICS)
    return not is_statistic and Partial() not in (target.spec.placements or ())


def _slabs(values: Array) -> Iterator[Array]:
    for box in boxes.slabs(values.shape, _SLAB_BYTES // values.itemsize):
        yield np.ascontiguousarray(values[boxes.index_of(box)])


def _is_finite(values: Array) -> bool:
    is_exact = not is_floating(values.dtype) and values.dtype.kind != "c"
    return is_exact or all(np.isfinite(slab).all() for slab in _slabs(values))


def _digest(parts: Iterable[bytes | memoryview]) -> int:
    state = hashlib.sha256()
    for part in parts:
        state.update(part)
    return int.from_bytes(state.digest()[:8], "little")


def _compare(backend: Backend, found: _Findings) -> list[dict[str, list[str]]]:
    """Every rank's faults. Names travel only where there is one."""
    own = np.array([(shard, digest) for shard, (_, digest) in found.shards.items()], _FINGERPRINT)
    seen = np.frombuffer(b"".join(backend._all_gather(own.tobytes()) or ()), _FINGERPRINT)
    seen = seen[np.argsort(seen["shard"])]
    before, after = seen[:-1], seen[1:]
    clashes = (before["shard"] == after["shard"]) & (before["values"] != after["values"])
    differing = set(after["shard"][clashes].tolist())
    if names := [name for shard, (name, _) in found.shards.items() if shard in differing]:
        found.faults[_DIFFERENT] = names
    return [
        json.loads(each) for each in backend._all_gather(json.dumps(found.faults).encode()) or ()
    ]


def _in_words(by_rank: Sequence[dict[str, list[str]]]) -> Iterator[str]:
    for fault in (_FAILED, _DEFERRED, _NOT_FINITE, _DIFFERENT):
        if ranks := [rank for rank, faults in enumerate(by_rank) if fault in faults]:
            names = dict.fromkeys(name for rank in ranks for name in by_rank[rank][fault])
            where = "" if len(by_rank) == 1 else f" on {_rank_list(ranks)}"
            yield f"{fault}{where}: {listing(names)}.{_ADVICE.get(fault, '')}"


def _rank_list(ranks: Sequence[int], limit: int = 8) -> str:
    rest = f" and {len(ranks) - limit} more" if ranks[limit:] else ""
    return f"rank{'s' if ranks[1:] else ''} {', '.join(map(str, ranks[:limit]))}{rest}"

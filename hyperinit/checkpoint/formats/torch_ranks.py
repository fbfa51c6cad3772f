"""One ``torch.save`` for each rank, such as verl's ``model_world_size_8_rank_0.pt``."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from hyperinit.checkpoint.formats.interface import CheckpointFormat
from hyperinit.checkpoint.formats.pickled_tensors import tensors_in
from hyperinit.checkpoint.formats.pickled_values import values_in
from hyperinit.checkpoint.formats.ranks import are_copies, has_merged_weights, require_ranks
from hyperinit.checkpoint.formats.torch_containers import read_saved
from hyperinit.checkpoint.formats.torch_joining import wholes_of
from hyperinit.checkpoint.formats.torch_shards import Held, held_in
from hyperinit.checkpoint.io.damage import parsing
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.io.ranges import Unreadable
from hyperinit.checkpoint.stored.nesting import Keys
from hyperinit.checkpoint.stored.tensor_parallel import Parts
from hyperinit.checkpoint.stored.tensors import StoredTensor, recipe_of
from hyperinit.core.errors import CheckpointError, CheckpointNotFoundError, listing

_NAME = re.compile(r"(.*rank[_-]?)(\d{1,6})((?!\d)[^:]*\.(?:pt|pth|bin))")
_COUNT = re.compile(r"(?:world_size_|-of-)(\d{1,6})")
_NOT_WEIGHTS = re.compile(
    r"^\.|optim|extra_state|sched|rng|random|scaler|data_?loader|_states\.pt$"
)


@dataclass(frozen=True)
class _Series:
    """Files whose names differ only in the rank."""

    before: str
    after: str
    names: list[tuple[int, str]]

    @property
    def count(self) -> int | None:
        match = _COUNT.search(self.before + self.after)
        return int(match[1]) if match else None

    def name_of(self, rank: int) -> str:
        digits = min(len(name) for _, name in self.names) - len(self.before + self.after)
        return f"{self.before}{rank:0{digits}}{self.after}"

    def files(self, folder: CheckpointPath) -> list[CheckpointPath]:
        ranks = [rank for rank, _ in self.names]
        require_ranks(folder, ranks, self.count or max(ranks) + 1, self.name_of)
        return [folder / name for _, name in sorted(self.names)]


def _series_among(names: Sequence[str]) -> list[_Series]:
    found = defaultdict(list)
    for match in filter(None, map(_NAME.fullmatch, names)):
        found[match[1], match[3]].append((int(match[2]), match[0]))
    return [_Series(*around, members) for around, members in found.items()]


def _weights_among(names: Sequence[str]) -> list[_Series]:
    """Without a count, a number may mean something else, as in ``lora_rank_8.pt``."""
    return [
        series
        for series in _series_among(names)
        if not _NOT_WEIGHTS.search(series.before + series.after)
        and len(series.names) > 1  # A lone file may hold the whole model.
        and (series.count or min(series.names)[0] < 2)
    ]


class TorchRanks(CheckpointFormat):
    name = "torch-ranks"

    def recognizes(self, path: CheckpointPath) -> bool:
        names = path.names()
        return not has_merged_weights(names) and bool(_weights_among(names))

    def read(self, path: CheckpointPath) -> dict[Keys, StoredTensor | Parts]:
        series = self._series(path)
        holders = _holders([_read_rank(file) for file in series.files(path)])
        plain = {
            keys: tensors
            for keys, each in holders.items()
            if len(tensors := [t for t in each if isinstance(t, StoredTensor)]) == len(each)
        }
        equal = {keys for keys, each in plain.items() if are_copies(list(map(recipe_of, each)))}
        if len(equal) < len(plain) == len(holders):
            # These may be tensor-parallel files, in which slices of zeros are equal too.
            equal = {keys for keys, each in plain.items() if len(each) == 1}
        found = _joined_all(path, {k: v for k, v in holders.items() if k not in plain}, series)
        for keys, tensors in plain.items():
            found[keys] = tensors[0] if keys in equal else Parts(".".join(keys), tensors)
        return {keys: found[keys] for keys in holders}

    def _plain_values(self, path: CheckpointPath) -> dict[Keys, Callable[[], object]]:
        values: dict[Keys, Callable[[], object]] = {}
        for saved in map(read_saved, self._series(path).files(path)):
            values = values_in(saved.tree, saved.file, saved.tensor_of) | values
        return values

    def _series(self, folder: CheckpointPath) -> _Series:
        first, *others = _weights_among(folder.names())
        if others:
            raise CheckpointError(
                f"{folder} holds several checkpoints with a file for each rank: "
                f"{listing(each.name_of(0) for each in [first, *others])}. Give the path of one "
                "of those files, or keep the files of one checkpoint."
            )
        return first


def read_with_other_ranks(file: CheckpointPath) -> dict[Keys, StoredTensor | Parts]:
    """One file's tensors. The rest of a distributed one comes from the other ranks' files."""
    own = _read_rank(file)
    shares = {keys: held for keys, held in own.items() if isinstance(held, Held)}
    found: dict[Keys, StoredTensor | Parts] = {}
    whole = {
        k: [h]
        for k, h in shares.items()
        if [t.shape for t in h.local] == [h.shape] and not any(h.position)
    }
    try:
        found = _joined_all(file, whole, None)
        if len(whole) < len(shares):
            found |= _joined_with_siblings(file, own)
    except CheckpointError as error:
        # The file's other tensors may be all that is wanted.
        for keys, held in shares.items():
            refused = Unreadable(file, held.shape, f"one rank's part of a {held.kind}", str(error))
            found.setdefault(keys, StoredTensor(refused, "torch"))
    return {keys: found[keys] if isinstance(t, Held) else t for keys, t in own.items()}


def _joined_with_siblings(
    file: CheckpointPath, own: Mapping[Keys, StoredTensor | Held]
) -> dict[Keys, StoredTensor | Parts]:
    folder = file.parent
    everything = _series_among([*{*folder.names(), file.name}])
    series = next((each for each in everything if file.name in dict(each.names).values()), None)
    if series is None:
        raise CheckpointError(
            "Put all ranks' files into one folder, with names such as model_rank_0.pt."
        )
    ranks = [own if f.name == file.name else _read_rank(f) for f in series.files(folder)]
    holders = {k: each for k, each in _holders(ranks).items() if isinstance(own.get(k), Held)}
    return _joined_all(folder, holders, series)


def _read_rank(file: CheckpointPath) -> dict[Keys, StoredTensor | Held]:
    saved = read_saved(file)
    with parsing(file, "a file of torch.save"):
        return tensors_in(saved.tree, file, lambda v: held_in(saved, v) or saved.tensor_of(v))


def _holders(
    ranks: Sequence[Mapping[Keys, StoredTensor | Held]],
) -> dict[Keys, list[StoredTensor | Held]]:
    """Pipeline stages hold different names."""
    holders = defaultdict(list)
    for rank in ranks:
        for keys, tensor in rank.items():
            holders[keys].append(tensor)
    return holders


def _joined_all(
    where: CheckpointPath,
    holders: Mapping[Keys, Sequence[StoredTensor | Held]],
    series: _Series | None,
) -> dict[Keys, StoredTensor | Parts]:
    names = {tuple(each): ".".join(keys) for keys, each in holders.items()}

    @cache  # Tied tensors are joined once.
    def replicas(shares: tuple[StoredTensor | Held, ...]) -> list[StoredTensor]:
        recipes = wholes_of(where, names[shares], shares)
        if recipes is None:
            raise _incomplete(where, names[shares], series)
        return [StoredTensor(recipe, "torch") for recipe in recipes]

    found = {keys: replicas(tuple(each)) for keys, each in holders.items()}
    return {k: Parts(".".join(k), each) if each[1:] else each[0] for k, each in found.items()}


def _incomplete(where: CheckpointPath, name: str, series: _Series | None) -> CheckpointError:
    if series and not series.count:
        return CheckpointNotFoundError(
            f"{series.name_of(len(series.names))} is missing from {where}, or a file there is "
            f"repeated: they do not hold all of {name!r}. Copy or download the rest."
        )
    return CheckpointError(
        f"The parts of {name!r} in {where} do not make up the whole. One rank's file may be a "
        "copy of another's, or from another save: copy or download them again."
    )

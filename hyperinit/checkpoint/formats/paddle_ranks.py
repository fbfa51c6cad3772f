"""A file for each of Paddle's tensor-parallel and pipeline ranks: ``model_state.tp00.pdparams``."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from hyperinit.checkpoint.formats.interface import CheckpointFormat
from hyperinit.checkpoint.formats.paddle_save import PaddleSave
from hyperinit.checkpoint.formats.ranks import are_copies, is_constant, require_ranks
from hyperinit.checkpoint.formats.safetensors import read_with_metadata
from hyperinit.checkpoint.io.damage import parsing, read_json
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.io.ranges import Unreadable, files_of
from hyperinit.checkpoint.stored.nesting import Keys
from hyperinit.checkpoint.stored.tensor_parallel import Parts
from hyperinit.checkpoint.stored.tensors import StoredTensor, recipe_of
from hyperinit.core.errors import CheckpointError, CheckpointNotFoundError, listing, warn

# A rank's place along each kind of parallelism. Its tensors may be dealt out to numbered files.
_NAME = re.compile(
    r"(?!\.|optimizer|master_weights)(?P<stem>.+)\."
    r"(?P<place>(tp|pp|shard|moe)\d{1,4}(_(pp|shard|moe)\d{1,4}){0,3})"
    r"(-(?P<number>\d{5})-of-(?P<count>\d{5}))?(?P<suffix>\.pdparams|\.safetensors)"
)
_AXIS = re.compile(r"([a-z]+)(\d+)")
_DEGREES = {
    "config.json": {"tp": "tensor_parallel_degree"},
    "model_meta.json": {"tp": "mp_degree", "pp": "pp_degree"},
}

# PaddleNLP and paddleformers give a rank its share of each segment of these layers.
_SEGMENTS = {
    **dict.fromkeys(("gate_up_fused_proj", "gate_up_proj", "up_gate_proj"), (1, 1)),
    "c_attn": (1, 1, 1),
}


class PaddleRanks(CheckpointFormat):
    name = "paddle-ranks"

    def recognizes(self, path: CheckpointPath) -> bool:
        files = _files_in(path)
        # One stage's file holds whole tensors, and can be a checkpoint by itself.
        return len(files) > 1 or any(file["place"].startswith("tp") for file in files)

    def read(self, path: CheckpointPath) -> dict[Keys, StoredTensor | Parts]:
        files = _files_in(path)
        _require_one_whole_save(path, files)
        ranks = sorted({_place(file).get("tp", 0) for file in files})
        holders: dict[Keys, dict[int, list[StoredTensor]]] = defaultdict(lambda: defaultdict(list))
        for file in sorted(files, key=lambda file: tuple(_place(file).values())):
            for keys, tensor in _read_rank(path._child(file[0])).items():
                holders[keys][_place(file).get("tp", 0)].append(tensor)
        for keys, held in holders.items():
            if len(held) not in (1, len(ranks)):
                raise CheckpointError(
                    f"The files in {path} are not parts of one checkpoint: only the "
                    f"tensor-parallel ranks {sorted(held)} hold {'.'.join(keys)!r}."
                )
        return {keys: _entry(".".join(keys), [*held.values()]) for keys, held in holders.items()}


def _files_in(folder: CheckpointPath) -> list[re.Match[str]]:
    return [match for name in folder.names() if (match := _NAME.fullmatch(name))]


def _place(file: re.Match[str]) -> dict[str, int]:
    return {axis: int(index) for axis, index in _AXIS.findall(file["place"])}


def _require_one_whole_save(folder: CheckpointPath, files: Sequence[re.Match[str]]) -> None:
    saves = {(file["stem"], *_place(file), file["suffix"]): file[0] for file in files}
    if len(saves) > 1:
        raise CheckpointError(
            f"{folder} holds several checkpoints with a file for each rank: "
            f"{listing(saves.values())}. Keep the files of one."
        )
    by_place = defaultdict(list)
    for file in files:
        by_place[tuple(_place(file).values())].append(file)
    axes, (stem, suffix) = list(_place(files[0])), files[0].group("stem", "suffix")
    recorded = dict(_recorded_degrees(folder))
    # A name has an axis only if there are at least two ranks along it.
    degrees = [
        max(1 if axis == "moe" else 2, recorded.get(axis, 0), max(along) + 1)
        for axis, along in zip(axes, zip(*by_place, strict=True), strict=True)
    ]
    for place in itertools.product(*map(range, degrees)):
        name = f"{stem}.{'_'.join(map('{}{:02}'.format, axes, place))}"
        if not (own := by_place.get(place)):
            raise CheckpointNotFoundError(
                f"{name}{suffix} is missing from {folder}. Copy or download it."
            )
        count = int(own[0]["count"] or 1)
        numbers = [int(file["number"] or 1) - 1 for file in own]
        require_ranks(folder, numbers, count, partial(_numbered, name, count, suffix))


def _numbered(name: str, count: int, suffix: str, index: int) -> str:
    return f"{name}-{index + 1:05}-of-{count:05}{suffix}"


def _recorded_degrees(folder: CheckpointPath) -> Iterator[tuple[str, int]]:
    """The names do not count the ranks, so only PaddleNLP's notes tell of a lost last one."""
    for name, keys in _DEGREES.items():
        if name not in folder.names():
            continue
        try:
            notes = read_json(folder / name, 0, (folder / name).size)
            notes = notes.get("parallel_config", notes)
            yield from {
                a: min(int(notes[k]), 10_000) for a, k in keys.items() if k in notes
            }.items()
        except (CheckpointError, AttributeError, TypeError, ValueError, OverflowError):
            warn(f"{folder / name} cannot be read, so it cannot confirm the number of ranks.")


def _read_rank(file: CheckpointPath) -> Mapping[Keys, StoredTensor]:
    if file.name.endswith(".safetensors"):
        tensors = read_with_metadata(file, saved_by="paddle")[0]
        return {(name,): tensor for name, tensor in tensors.items()}
    with parsing(file, "a file of paddle.save"):
        return PaddleSave().read(file)


def _entry(name: str, ranks: Sequence[Sequence[StoredTensor]]) -> StoredTensor | Parts:
    """``ranks`` has what each tensor-parallel rank holds in its stages and replicas."""
    slices = [held[0] for held in ranks]
    first = recipe_of(slices[0])
    if not all(are_copies(list(map(recipe_of, held))) for held in ranks):
        kind, advice = "one of several tensors of this name", "Give the path of one rank's file."
        return StoredTensor(Unreadable(files_of(first)[0], first.shape, kind, advice), "paddle")
    if len(slices) == 1:
        return slices[0]
    is_copy = are_copies(list(map(recipe_of, slices))) and not is_constant(first)
    segments = _SEGMENTS.get(name.rpartition(".")[0].rpartition(".")[2], ())
    return Parts(name, slices, None if is_copy else "unknown", segments)

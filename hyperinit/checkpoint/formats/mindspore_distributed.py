"""MindSpore's ``rank_N`` folders, each with one rank's slices, and the strategy that made them."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

from hyperinit.checkpoint.formats.interface import CheckpointFormat
from hyperinit.checkpoint.formats.mindspore_save import MindSporeSave
from hyperinit.checkpoint.formats.mindspore_strategy import Split, is_strategy, read_strategy
from hyperinit.checkpoint.formats.ranks import are_copies, is_constant, require_ranks
from hyperinit.checkpoint.formats.safetensors import Safetensors
from hyperinit.checkpoint.io.damage import damaged, parsing, refuse_stand_in
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.io.ranges import Unreadable, files_of
from hyperinit.checkpoint.stored.chunks import assemble
from hyperinit.checkpoint.stored.nesting import Keys
from hyperinit.checkpoint.stored.tensors import StoredTensor, recipe_of, sizes
from hyperinit.core.errors import CheckpointError, CheckpointNotFoundError, listing, warn
from hyperinit.core.recipes.base import Recipe

_RANK = re.compile(r"rank_(\d{1,9})")
_STEP = re.compile(r"-(\d+)_(\d+)\.\w+$")  # the epoch and step that ModelCheckpoint appends


class MindSporeDistributed(CheckpointFormat):
    name = "mindspore-distributed"

    def recognizes(self, path: CheckpointPath) -> bool:
        folders = _rank_folders(path)
        return any(name.endswith((".ckpt", ".safetensors")) for f in folders for name in f.names())

    def read(self, path: CheckpointPath) -> dict[str, StoredTensor]:
        folders = _rank_folders(path)
        ranks = [_rank_of(folder) for folder in folders]
        splits, needed = _read_strategies(path)
        if not splits and len(ranks) > 1:
            raise CheckpointNotFoundError(
                f"{path} has no strategy file, and only that tells how its {len(ranks)} ranks' "
                "slices fit together. Put it into that folder. If each rank saved the whole "
                "model, give the path of one rank's file."
            )
        require_ranks(path, ranks, max(ranks[-1] + 1, needed), "rank_{}".format)
        holders: dict[str, dict[int, Recipe]] = defaultdict(dict)
        for rank, file in enumerate(_latest_files(folders)):
            for name, tensor in _read_rank(file).items():
                holders[name][rank] = recipe_of(tensor)
        if _hold_whole_tensors(path, holders, splits):
            splits = {}
        return {
            name: StoredTensor(_joined(path, name, slices, splits.get(name)), "mindspore")
            for name, slices in holders.items()
        }

    def _plain_values(self, path: CheckpointPath) -> Mapping[Keys, Callable[[], object]]:
        first = _latest_files(_rank_folders(path)[:1], quiet=True)[0]
        return _format_of(first)._plain_values(first)


def _rank_folders(folder: CheckpointPath) -> list[CheckpointPath]:
    return sorted((folder / name for name in folder.names() if _RANK.fullmatch(name)), key=_rank_of)


def _rank_of(folder: CheckpointPath) -> int:
    return int(folder.name.removeprefix("rank_"))


def _read_strategies(folder: CheckpointPath) -> tuple[dict[str, Split], int]:
    """Each parameter's split in the first stage that has it, and the number of ranks."""
    found: dict[tuple[int, str], tuple[Split, CheckpointPath]] = {}
    for place in (folder, folder / "strategy"):
        for file in (place / name for name in place.names() if ":" not in name):
            if "strategy" in file.name:
                refuse_stand_in(file)
            if not is_strategy(file):
                continue
            with parsing(file, "a MindSpore strategy"):
                for name, stage, split in read_strategy(file):
                    first, other = found.setdefault((stage, name), (split, file))
                    if first != split:
                        raise CheckpointError(
                            f"{file} and {other} split {name!r} differently. Keep only the "
                            "strategy that this checkpoint was saved with."
                        )
    splits = {name: found[stage, name][0] for stage, name in sorted(found, reverse=True)}
    needed = ((stage + 1) * math.prod(split.mesh) for (stage, _), (split, _) in found.items())
    return splits, max(needed, default=1)


def _latest_files(folders: list[CheckpointPath], *, quiet: bool = False) -> list[CheckpointPath]:
    """Training leaves several steps in each folder. All ranks must have reached the last."""

    def step(name: str) -> tuple[int, ...]:
        return tuple(map(int, match.groups())) if (match := _STEP.search(name)) else ()

    files, several = [], False
    for folder in folders:
        names = [name for name in folder.names() if name.endswith((".ckpt", ".safetensors"))]
        if not names:
            raise CheckpointNotFoundError(f"{folder} has no checkpoint. Copy or download it.")
        if len(names) > 1 and len({_STEP.sub("", name) for name in names}) > 1:
            raise CheckpointError(f"{folder} holds {listing(names)}. Keep the one to be loaded.")
        files.append(folder / max(names, key=step))
        several |= len(names) > 1
        if step(files[-1].name) != step(files[0].name):
            raise CheckpointError(
                f"{files[0]} and {files[-1]} are from different steps. Remove the later step's "
                "files if saving it was interrupted."
            )
    if several and not quiet:
        warn(f"{folders[0]} holds several steps. The last is used: {files[0].name}.")
    return files


def _format_of(file: CheckpointPath) -> Safetensors | MindSporeSave:
    return Safetensors() if Safetensors().recognizes(file) else MindSporeSave()


def _read_rank(file: CheckpointPath) -> dict[str, StoredTensor]:
    refuse_stand_in(file)
    with parsing(file, (format := _format_of(file)).name):
        return format.read(file)


def _hold_whole_tensors(
    folder: CheckpointPath, holders: Mapping[str, Mapping[int, Recipe]], splits: Mapping[str, Split]
) -> bool:
    """With ``integrated_save=True`` every rank saves whole tensors, and no file says so.

    The sign is that ranks hold equal values where the strategy gives them different slices.
    """
    equal = {}
    for name, slices in holders.items():
        (first_rank, first), *others = slices.items()
        if name not in splits or not math.prod(first.shape) or isinstance(first, Unreadable):
            continue
        place = partial(splits[name].position, ndim=len(first.shape))
        if other := next((each for rank, each in others if place(rank) != place(first_rank)), None):
            if not are_copies([first, other]):
                return False
            equal[name] = first
    if equal and all(map(is_constant, equal.values())):
        raise CheckpointError(
            f"The ranks in {folder} hold the same constants for {listing(equal)}, so they may have "
            "saved slices or whole tensors. If they saved with integrated_save=True, give the path "
            "of one rank's file. Otherwise merge them with MindSpore."
        )
    return bool(equal)


def _joined(
    folder: CheckpointPath, name: str, slices: Mapping[int, Recipe], split: Split | None
) -> Recipe:
    first_rank, first = next(iter(slices.items()))
    if split is None or isinstance(first, Unreadable):
        return first
    local, ndim = first.shape, len(first.shape)
    if len(split.parts(ndim)) != ndim:
        raise damaged(folder, f"its strategy does not fit the slices {local} of {name!r}")
    shape = sizes(folder, [n * parts for n, parts in zip(local, split.parts(ndim), strict=True)])
    if split.reordered and shape != local:
        advice = "Merge it with mindspore.merge_sliced_parameter."
        return Unreadable(files_of(first)[0], shape, "slices of a manual or field split", advice)
    stage_size = math.prod(split.mesh)
    chunks: dict[tuple[int, ...], Recipe] = {}
    for rank, recipe in slices.items():
        if rank // stage_size == first_rank // stage_size:
            if (recipe.shape, recipe.dtype) != (local, first.dtype):
                raise damaged(folder, f"rank_{rank} and rank_{first_rank} disagree about {name!r}")
            corner = tuple(i * n for i, n in zip(split.position(rank, ndim), local, strict=True))
            chunks.setdefault(corner, recipe)
    return assemble(folder, name, shape, first.dtype, list(chunks.items()))

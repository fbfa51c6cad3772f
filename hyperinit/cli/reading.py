"""The options with which commands open checkpoints, and the tensors that they then work on."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from hyperinit.api.opening import open_contents
from hyperinit.api.summary.text import counted
from hyperinit.checkpoint.io.ranges import unreadable_in
from hyperinit.checkpoint.stored.contents import Checkpoint, Contents, weights_of
from hyperinit.checkpoint.stored.tensor_parallel import Parts, split_dims
from hyperinit.checkpoint.stored.tensors import StoredTensor, recipe_of, saver_of
from hyperinit.core.errors import CheckpointError, UsageError, listing, warn
from hyperinit.core.recipes.base import Recipe

CHECKPOINT = "a file, a folder, hf://org/name or a URL"

# Where the weights are not nested under a key of their own, this is how their neighbours start.
_OPTIMIZERS = re.compile(r"(optimizers?|optim|optimizer_state_dict|optimizer_states?)\.")


def add_split(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--split",
        metavar="PATTERN=DIM",
        type=_split_rule,
        action="append",
        default=[],
        help="for tensor-parallel files with other names than Llama's: the dimension along which "
        "matching tensors were split, or 'none' for copies. Repeat it; the first match wins",
    )


def add_all(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--all",
        action="store_true",
        help="take all tensors of a training checkpoint, by their full names, not just the weights",
    )


def _split_rule(text: str) -> tuple[str, int | None]:
    pattern, _, dim = text.rpartition("=")
    if not pattern or not (dim.lower() == "none" or dim.removeprefix("-").isdecimal()):
        raise argparse.ArgumentTypeError(f"expected '*.wo.weight=1' or '*.bias=none', not {text!r}")
    return pattern, None if dim.lower() == "none" else int(dim)


def split_of(arguments: argparse.Namespace) -> dict[str, int | None]:
    split: dict[str, int | None] = {}
    for pattern, dim in arguments.split:
        split.setdefault(pattern, dim)
    return split


@dataclass(frozen=True)
class Selection:
    """The tensors of a checkpoint that `convert` or `diff` is to read."""

    contents: Contents
    tensors: Mapping[str, StoredTensor]
    left_out: list[str]
    saved_by: str | None

    @property
    def recipes(self) -> dict[str, Recipe]:
        return {name: recipe_of(tensor) for name, tensor in self.tensors.items()}


def select(path: str, arguments: argparse.Namespace) -> Selection:
    contents = open_contents(path)
    parts = [entry for entry in contents.tensors.values() if isinstance(entry, Parts)]
    dims = split_dims(parts, split := split_of(arguments))
    if unknown := [each.name for each in parts if each not in dims]:
        raise UsageError(
            f"The files in {path} do not say how they split {listing(unknown)}. Pass --split "
            "'PATTERN=DIM', with none as the dimension of a tensor that every file holds whole."
        )
    checkpoint = Checkpoint(contents, split)
    tensors = dict(checkpoint) if arguments.all else weights_of(checkpoint)
    if not arguments.all and not all(map(_OPTIMIZERS.match, tensors)):
        tensors = {name: each for name, each in tensors.items() if not _OPTIMIZERS.match(name)}
    if not tensors:
        raise CheckpointError(f"{path} holds no tensors. Give the path of the weights.")
    for name, tensor in tensors.items():
        if unreadable := unreadable_in(recipe_of(tensor)):
            raise CheckpointError(f"{name!r} {unreadable.reason}")
    taken = set(map(recipe_of, tensors.values()))
    left_out = [name for name, tensor in checkpoint.items() if recipe_of(tensor) not in taken]
    if left_out:
        warn(
            f"Left out {counted(len(left_out), 'tensor')} that {path} holds beside the weights: "
            f"{listing(left_out, 3)}. Pass --all to take everything."
        )
    return Selection(contents, tensors, left_out, common_saver(tensors.values()))


def common_saver(tensors: Iterable[StoredTensor]) -> str | None:
    """A plain array beside a framework's tensors must not erase the record of their layout."""
    savers = set(map(saver_of, tensors)) - {None}
    return savers.pop() if len(savers) == 1 else None

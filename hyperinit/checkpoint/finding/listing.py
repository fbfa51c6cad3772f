"""Step one: lists what in a folder might be its checkpoint, going by names alone."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum, auto

from hyperinit.checkpoint.formats.interface import CheckpointFormat
from hyperinit.checkpoint.io.paths import CheckpointPath

# What model libraries save, in the order in which they look for it, and its format.
USUAL_NAMES = {
    "model.safetensors": "safetensors",
    "model.safetensors.index.json": "safetensors",
    "pytorch_model.bin": "torch",
    "pytorch_model.bin.index.json": "torch",
    "model_state.pdparams": "paddle",
    "model_state.pdparams.index.json": "paddle",
}
NUMBERED = re.compile(
    r"(?P<stem>.*)-(?P<number>\d{1,6})-of-(?P<count>\d{1,6})(?P<suffix>(\.\w+){1,2})", re.DOTALL
)
INDEX = re.compile(
    r"(?P<stem>.*?)(?P<suffix>\.\w+)?\.index(?P<variant>\.\w+)?\.json", re.DOTALL | re.IGNORECASE
)

_WEIGHTS_SUFFIX = re.compile(r".*\.(pdparams|ckpt|pth|pt|bin)(\.tar)?", re.DOTALL)
_NEVER_WEIGHTS = re.compile(
    r"\..*|.*\.(json|md|txt|py|ya?ml|pdopt|distcp|png|jpg)"
    r"|(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\.(bin|pt|pth)"
    r"|flex-ckpt\.auto_generated\.metadata",  # paddleformers' index of the files beside it
    re.DOTALL,
)
_TRAINING_STATE = re.compile(
    r"(optim|optimizer|scheduler|sampler|extra_state|random_states|rng_state|master_weights)"
    r"([-_.]|\d|rank|world_size|state|shard|[tpd]p)*\.\w+"
)
# As transformers and diffusers name them: model.fp16.safetensors.
_VARIANT = re.compile(r"(?P<stem>.+)\.(?P<word>\w+)\.(safetensors|bin)", re.DOTALL)
_USUAL_VARIANT = re.compile(r"(fp|bf|b?float|int)\d+\w*|(non?_?)?ema")


class Standing(IntEnum):
    """How strong a candidate's claim is. The lowest wins."""

    USUAL_NAME = auto()
    WHOLE_FOLDER = auto()  # in a format that has a file for each rank, say
    SAFETENSORS_INDEX = auto()
    SAFETENSORS = auto()
    INDEX = auto()
    WEIGHTS_SUFFIX = auto()
    ANY_NAME = auto()  # It counts only if a format recognises it.
    VARIANT = auto()
    # The names of these say that they are not the weights, so passing them over needs no word.
    USUAL_VARIANT = auto()
    TRAINING_STATE = auto()


@dataclass(frozen=True)
class Candidate:
    """One file, an index, a set of numbered files, or the folder itself in a ``format``."""

    paths: tuple[CheckpointPath, ...]
    standing: Standing
    title: str = ""  # the name that it would have as one file, in lower case
    format: CheckpointFormat | None = None

    @property
    def name(self) -> str:
        return f"its {self.format.name} files" if self.format else self.paths[0].name


def candidates_in(folder: CheckpointPath, formats: Iterable[CheckpointFormat]) -> list[Candidate]:
    """The strongest first. ``formats`` are those that recognise the folder as a whole."""
    listed = folder.names()
    # A web server need not list its files.
    usual = [name for name in USUAL_NAMES if name in listed or (folder / name).is_file()]
    groups: dict[object, list[str]] = {}
    for name in dict.fromkeys([*usual, *listed]):
        if not _NEVER_WEIGHTS.fullmatch(name) or (INDEX.fullmatch(name) and name[0] != "."):
            shard = NUMBERED.fullmatch(name)
            key = shard.group("stem", "count", "suffix") if shard else name
            groups.setdefault(key, []).append(name)
    found = [
        Candidate(tuple(map(folder._child, names)), _standing(names[0]), _title(names[0]))
        for names in groups.values()
    ]
    stems = {each.title.rpartition(".")[0] for each in found if each.standing < Standing.ANY_NAME}
    found = [_as_variant(each, stems) for each in found]
    found += [Candidate((folder,), Standing.WHOLE_FOLDER, format=each) for each in formats]
    return sorted(found, key=lambda each: each.standing)


def _title(name: str) -> str:
    if index := INDEX.fullmatch(name):
        name = "".join(part or "" for part in index.group("stem", "variant", "suffix"))
    elif shard := NUMBERED.fullmatch(name):
        name = shard["stem"] + shard["suffix"]
    return name.lower()


def _standing(name: str) -> Standing:
    title, indexed = _title(name), INDEX.fullmatch(name)
    if name in USUAL_NAMES:
        return Standing.USUAL_NAME
    if _TRAINING_STATE.fullmatch(title):
        return Standing.TRAINING_STATE
    if title.endswith(".safetensors"):
        return Standing.SAFETENSORS_INDEX if indexed else Standing.SAFETENSORS
    if indexed:
        return Standing.INDEX
    return Standing.WEIGHTS_SUFFIX if _WEIGHTS_SUFFIX.fullmatch(title) else Standing.ANY_NAME


def _as_variant(candidate: Candidate, stems: set[str]) -> Candidate:
    """A variant gives way to its main weights, whichever format those have."""
    variant = _VARIANT.fullmatch(candidate.title)
    if not variant or variant["stem"] not in stems:
        return candidate
    usual = _USUAL_VARIANT.fullmatch(variant["word"])
    return replace(candidate, standing=Standing.USUAL_VARIANT if usual else Standing.VARIANT)

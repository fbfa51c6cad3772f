"""Finds the checkpoint at a path, and the format that reads it."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from hyperinit.checkpoint.finding.indexes import (
    NUMBERED,
    first_shard,
    is_index,
    read_indexed,
    read_numbered,
)
from hyperinit.checkpoint.formats.interface import CheckpointFormat
from hyperinit.checkpoint.io.damage import parsing, refuse_stand_in
from hyperinit.checkpoint.io.paths import CheckpointPath, LocalPath
from hyperinit.checkpoint.stored.contents import Contents, as_entry
from hyperinit.checkpoint.stored.nesting import flatten
from hyperinit.core.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    UsageError,
    UsageTypeError,
    listing,
)

# Names only choose among the files of a folder. The first that is there wins.
_USUAL_NAMES = {
    "model.safetensors": "safetensors",
    "model.safetensors.index.json": "safetensors",
    "pytorch_model.bin": "torch",
    "pytorch_model.bin.index.json": "torch",
    "model_state.pdparams": "paddle",
    "model_state.pdparams.index.json": "paddle",
}
_LIKELY_NAMES = (
    ("*.safetensors.index.json",),
    ("*.safetensors",),
    ("*.index.json",),
    ("*.pdparams", "*.ckpt", "*.pth", "*.pt", "*.bin"),
    ("*",),
)
_NEVER_WEIGHTS = re.compile(
    r"\..*|.*(?<!\.index)\.json|.*\.(md|txt|py|ya?ml|pdopt|distcp|png|jpg)"
    r"|(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\.(bin|pt|pth)"
)


def locate(path: object, *, download: bool = True) -> CheckpointPath:
    if not isinstance(path, str | os.PathLike):
        raise UsageTypeError(f"A checkpoint's path is a str or a Path, not {type(path).__name__}.")
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise UsageError(f"{text!r} is not a path. Give a checkpoint's file, folder or URL.")
    if text.startswith("file://"):
        from urllib.request import url2pathname

        return LocalPath(url2pathname(text.removeprefix("file://")))
    if text.startswith("hf://"):
        from hyperinit.checkpoint.io.hub import hub_path

        return hub_path(text, download)
    if re.match(r"[A-Za-z][\w+.-]+(://|::.*://)", text):
        from hyperinit.checkpoint.io.remote import remote_path

        return remote_path(text)
    return LocalPath(os.path.expanduser(text))


def read_contents(
    path: CheckpointPath, formats: Sequence[CheckpointFormat], wanted: str | None = None
) -> Contents:
    """Index a file or folder. ``wanted`` names the only format to consider."""
    if wanted is not None:
        known = [each.name for each in formats]
        if wanted not in known:
            raise UsageError(f"Unknown format {wanted!r}. The choices are {known}.")
        formats = [formats[known.index(wanted)]]
    if not path.is_folder():
        return _read_file_or_index(path, formats)
    listed = path.names()
    for name, format in _USUAL_NAMES.items():
        if wanted in (None, format) and (name in listed or (path / name).is_file()):
            return _read_file_or_index(path / name, formats)
    found = _format_of(path, formats)
    return _read(path, found) if found else _read_folder(path, formats, wanted)


def _format_of(
    path: CheckpointPath, formats: Sequence[CheckpointFormat]
) -> CheckpointFormat | None:
    for each in formats:
        with parsing(path, each.name):
            if each.recognizes(path):
                return each
    return None


def _read(path: CheckpointPath, format: CheckpointFormat) -> Contents:
    with parsing(path, format.name):
        return Contents(path, format.name, flatten(format.read(path), path, as_entry))


def _read_file(file: CheckpointPath, formats: Sequence[CheckpointFormat]) -> Contents:
    size = file.size  # It says why, if the file is not there.
    if found := _format_of(file, formats):
        return _read(file, found)
    refuse_stand_in(file)
    raise CheckpointError(
        f"{file} is damaged, or in none of the formats {[each.name for each in formats]}. It has "
        f"{size} bytes, and starts with {file.head[:24]!r}."
    )


def _read_file_or_index(file: CheckpointPath, formats: Sequence[CheckpointFormat]) -> Contents:
    if is_index(file) and not _format_of(file, formats):
        return read_indexed(file, lambda shard: _read_file(shard, formats))
    return _read_file(file, formats)


def _read_folder(
    folder: CheckpointPath, formats: Sequence[CheckpointFormat], wanted: str | None
) -> Contents:
    listed = folder.names()
    names = [name for name in listed if not _NEVER_WEIGHTS.fullmatch(name) and ":" not in name]
    for patterns in _LIKELY_NAMES:
        files = [folder / n for n in names if any(fnmatchcase(n, each) for each in patterns)]
        files = [file for file in files if not file.is_folder()]
        if patterns == ("*",) or wanted:
            files = [file for file in files if _is_readable(file, formats)]
        if files and all(NUMBERED.fullmatch(file.name) for file in files):
            return read_numbered(folder, files, lambda shard: _read_file(shard, formats))
        if len(files) == 1:
            return _read_file_or_index(files[0], formats)
        if files:
            raise CheckpointError(
                f"{folder} holds several checkpoints: {listing(file.name for file in files)}. "
                "Give the path of one."
            )
    unfinished = any(name.endswith(".distcp") for name in listed)
    raise CheckpointNotFoundError(
        f"There is no {f'{wanted} ' if wanted else ''}checkpoint in {folder}. "
        + (f"It holds {listing(listed)}." if listed else "No files were found there.")
        + (" The .metadata file is missing, so saving may not have finished." * unfinished)
    )


def _is_readable(file: CheckpointPath, formats: Sequence[CheckpointFormat]) -> bool:
    if not file.is_file():
        return False
    if file.name.endswith(".index.json"):
        return is_index(file) and _format_of(first_shard(file), formats) is not None
    return _format_of(file, formats) is not None

"""Step three: reads the headers of the chosen files, each in the format that its content shows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from hyperinit.checkpoint.finding.diagnosis import unrecognised
from hyperinit.checkpoint.finding.indexes import is_index, read_indexed, read_numbered
from hyperinit.checkpoint.finding.listing import NUMBERED, Candidate
from hyperinit.checkpoint.formats.interface import CheckpointFormat
from hyperinit.checkpoint.io.damage import parsing
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.stored.contents import Contents, as_entry
from hyperinit.checkpoint.stored.nesting import flatten


def recognizes(format: CheckpointFormat, path: CheckpointPath) -> bool:
    with parsing(path, format.name):
        return format.recognizes(path)


def format_of(path: CheckpointPath, formats: Sequence[CheckpointFormat]) -> CheckpointFormat | None:
    return next((each for each in formats if recognizes(each, path)), None)


def read_candidate(candidate: Candidate, formats: Sequence[CheckpointFormat]) -> Contents:
    first = candidate.paths[0]
    if candidate.format:
        return _read_as(candidate.format, first)
    if NUMBERED.fullmatch(first.name):
        return read_numbered(candidate.paths, partial(_read_file, formats=formats))
    return read_file_or_index(first, formats)


def read_file_or_index(file: CheckpointPath, formats: Sequence[CheckpointFormat]) -> Contents:
    if is_index(file) and not format_of(file, formats):
        return read_indexed(file, partial(_read_file, formats=formats))
    return _read_file(file, formats)


def _read_file(file: CheckpointPath, formats: Sequence[CheckpointFormat]) -> Contents:
    file._require(0, 0)  # It says why, if the file is not there.
    if found := format_of(file, formats):
        return _read_as(found, file)
    raise unrecognised(file, [each.name for each in formats])


def _read_as(format: CheckpointFormat, path: CheckpointPath) -> Contents:
    with parsing(path, format.name):
        return Contents(path, format.name, flatten(format.read(path), path, as_entry))

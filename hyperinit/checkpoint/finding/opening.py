"""Opens a checkpoint in three steps: list a folder's candidates, choose one, read its headers."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence

from hyperinit.checkpoint.finding.choosing import choose, warn_of_rivals
from hyperinit.checkpoint.finding.diagnosis import diagnosing, refuse_unzipped
from hyperinit.checkpoint.finding.headers import read_candidate, read_file_or_index, recognizes
from hyperinit.checkpoint.finding.listing import candidates_in
from hyperinit.checkpoint.formats.interface import CheckpointFormat
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.stored.contents import Contents
from hyperinit.core.errors import UsageError
from hyperinit.core.filling.garbage import pausing_collection

_log = logging.getLogger(__name__)


@pausing_collection
def read_contents(
    path: CheckpointPath, formats: Sequence[CheckpointFormat], wanted: str | None = None
) -> Contents:
    """Index a file or folder. ``wanted`` names the only format to consider."""
    if wanted is not None:
        known = [each.name for each in formats]
        if wanted not in known:
            raise UsageError(f"Unknown format {wanted!r}. The choices are {known}.")
        formats = [formats[known.index(wanted)]]
    start = time.perf_counter()
    with diagnosing():
        contents = (
            _read_folder(path, formats, wanted) if path.is_folder() else _read_file(path, formats)
        )
    if _log.isEnabledFor(logging.DEBUG):
        seconds, files = time.perf_counter() - start, list(contents.files)
        _log.debug("Opened %s as %s in %.3f s: %s", format(path), contents.format, seconds, files)
    return contents


def _read_folder(
    folder: CheckpointPath, formats: Sequence[CheckpointFormat], wanted: str | None
) -> Contents:
    refuse_unzipped(folder)
    candidates = candidates_in(folder, [each for each in formats if recognizes(each, folder)])
    chosen = choose(folder, candidates, formats, wanted)
    contents = read_candidate(chosen, formats)
    warn_of_rivals(chosen, contents, candidates, formats)
    return contents


def _read_file(file: CheckpointPath, formats: Sequence[CheckpointFormat]) -> Contents:
    if file.name == "data.pkl":
        refuse_unzipped(file.parent)
    return read_file_or_index(file, formats)

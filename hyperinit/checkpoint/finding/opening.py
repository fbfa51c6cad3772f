"""Opens a checkpoint in three steps: list a folder's candidates, choose one, read its headers."""

from __future__ import annotations

from collections.abc import Sequence

from hyperinit.checkpoint.finding.choosing import choose, warn_of_rivals
from hyperinit.checkpoint.finding.diagnosis import diagnosing, refuse_unzipped
from hyperinit.checkpoint.finding.headers import read_candidate, read_file_or_index, recognizes
from hyperinit.checkpoint.finding.listing import candidates_in
from hyperinit.checkpoint.formats.interface import CheckpointFormat
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.stored.contents import Contents
from hyperinit.core.errors import UsageError


def read_contents(
    path: CheckpointPath, formats: Sequence[CheckpointFormat], wanted: str | None = None
) -> Contents:
    """Index a file or folder. ``wanted`` names the only format to consider."""
    if wanted is not None:
        known = [each.name for each in formats]
        if wanted not in known:
            raise UsageError(f"Unknown format {wanted!r}. The choices are {known}.")
        formats = [formats[known.index(wanted)]]
    with diagnosing():
        if not path.is_folder():
            if path.name == "data.pkl":
                refuse_unzipped(path.parent)
            return read_file_or_index(path, formats)
        refuse_unzipped(path)
        candidates = candidates_in(path, [each for each in formats if recognizes(each, path)])
        chosen = choose(path, candidates, formats, wanted)
        contents = read_candidate(chosen, formats)
        warn_of_rivals(chosen, contents, candidates, formats)
        return contents

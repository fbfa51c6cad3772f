"""How formats report a file that breaks their rules. `finding.diagnosis` may know the cause."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hyperinit.checkpoint.io.paths import CheckpointPath, DamageError
from hyperinit.core.errors import (
    CheckpointError,
    HyperinitError,
    HyperinitWarning,
)

MAX_JSON_BYTES = 100_000_000  # as in the safetensors library

# How the files start, in lower case, that failed downloads leave in a checkpoint's place.
LFS_POINTER = (b"version https://git-lfs",)
WEB_PAGE = (b"<!doctype", b"<html", b"<head", b"<body", b"<?xml", b"<error")


def damaged(file: object, cause: str) -> CheckpointError:
    return DamageError(f"{file} is damaged: {cause}. Copy, download or save it again.", file)


@contextmanager
def parsing(file: CheckpointPath, kind: str) -> Iterator[None]:
    """Blame the file if its structure is not what a parser takes for granted."""
    try:
        yield
    except (HyperinitError, HyperinitWarning, MemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error)[:200]}"
        raise damaged(file, f"it cannot be read as {kind} ({cause})") from error


def refuse_stand_in(file: CheckpointPath) -> None:
    """For a parser that would take an empty file, or a page of text, for one without tensors."""
    start = file.head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if file.is_file() and (not file.head or start.startswith(LFS_POINTER + WEB_PAGE)):
        raise damaged(file, "it holds no checkpoint")


def read_json(file: CheckpointPath, offset: int, size: int) -> Any:
    """JSON in any of its encodings, in which no key may have two values."""
    file._require(offset, size)
    if size > MAX_JSON_BYTES:
        raise damaged(file, f"it has {size} bytes of JSON, and the limit is {MAX_JSON_BYTES}")

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) == len(pairs):
            return found
        found = {}
        for key, value in pairs:
            if found.setdefault(key, value) is not value and found[key] != value:
                raise damaged(file, f"it lists {key[:200]!r} twice")
        return found

    with parsing(file, "JSON"):
        return json.loads(file.read(offset, size), object_pairs_hook=without_repeats)

"""Explains what is wrong with a file that cannot be read."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.core.errors import CheckpointError, HyperinitError, HyperinitWarning

MAX_JSON_BYTES = 100_000_000  # as in the safetensors library


def damaged(file: object, cause: str) -> CheckpointError:
    return CheckpointError(f"{file} is damaged: {cause}. Copy, download or save it again.")


@contextmanager
def parsing(file: CheckpointPath, kind: str) -> Iterator[None]:
    """Blame the file if its structure is not what a parser takes for granted."""
    try:
        yield
    except (HyperinitError, HyperinitWarning, MemoryError):
        raise
    except Exception as error:
        refuse_stand_in(file)
        cause = f"{type(error).__name__}: {str(error)[:200]}"
        raise damaged(file, f"it cannot be read as {kind} ({cause})") from error


def refuse_stand_in(file: CheckpointPath) -> None:
    """Raise for what failed downloads leave in a checkpoint's place."""
    if not file.is_file():
        return
    start = file.head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not file.head:
        raise CheckpointError(f"{file} is empty. Copy, download or save it again.")
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(
            f"{file} is a Git LFS pointer, not the file that it stands for. Fetch that with "
            "`git lfs pull`."
        )
    if start.startswith((b"<!doctype", b"<html", b"<head", b"<body", b"<?xml", b"<error")):
        raise CheckpointError(
            f"{file} is an HTML or XML page, not a checkpoint: a download probably ended at an "
            "error or login page. Check the address and your access, and download it again."
        )


def read_json(file: CheckpointPath, offset: int, size: int) -> Any:
    """JSON in any of its encodings, in which no key may have two values."""
    file._require(offset, size)
    if size > MAX_JSON_BYTES:
        raise damaged(file, f"it has {size} bytes of JSON, and the limit is {MAX_JSON_BYTES}")

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if found.setdefault(key, value) != value:
                raise damaged(file, f"it lists {key[:200]!r} twice")
        return found

    with parsing(file, "JSON"):
        return json.loads(file.read(offset, size), object_pairs_hook=without_repeats)

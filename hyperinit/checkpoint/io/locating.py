"""Turns what a user gives as a checkpoint's place into a path of the right store."""

from __future__ import annotations

import os
import re

from hyperinit.checkpoint.io.paths import CheckpointPath, LocalPath
from hyperinit.core.errors import CheckpointNotFoundError, UsageError, UsageTypeError


def locate(path: object) -> CheckpointPath:
    if isinstance(path, CheckpointPath):
        return path
    if not isinstance(path, str | os.PathLike):
        raise UsageTypeError(f"A checkpoint's path is a str or a Path, not {type(path).__name__}.")
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise UsageError(f"{text!r} is not a path. Give a checkpoint's file, folder or URL.")
    if start := re.match(r"file://(localhost(?=/))?", text):
        from urllib.request import url2pathname

        return LocalPath(url2pathname(text[start.end() :]))
    if text.startswith("hf://"):
        from hyperinit.checkpoint.io.hub import hub_path

        return hub_path(text)
    if (repository := re.fullmatch(r"(\w[\w.-]*)/[\w.-]+", text)) and not os.path.lexists(
        repository[1]
    ):
        raise CheckpointNotFoundError(
            f"{LocalPath(text)} does not exist. If you mean a model on the Hugging Face hub, "
            f"write hf://{text}."
        )
    if not re.match(r"[A-Za-z][\w+.-]+(://|::.*://)", text):
        return LocalPath(os.path.expanduser(text))
    from hyperinit.checkpoint.io.remote import explained, public, remote_path

    if not text.startswith(("http://", "https://")):
        return remote_path(text)
    with explained(public(text)):
        from hyperinit.checkpoint.io.web import web_path

        return web_path(text)

"""Files on a web server, read by range requests through fsspec's session.

fsspec's own reads take every failure for a missing file, and do not check that a server answered
with the range that was asked for, or from the same file.
"""

from __future__ import annotations

import posixpath
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import cached_property, partial
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urlsplit, urlunsplit

import aiohttp
import fsspec
import tenacity
from fsspec.asyn import sync
from yarl import URL

from hyperinit.checkpoint.io.damage import MAX_JSON_BYTES
from hyperinit.checkpoint.io.paths import HEAD_BYTES, CheckpointPath, changed
from hyperinit.checkpoint.io.remote import TIMEOUT_SECONDS, explained, public, read_by_requests
from hyperinit.core.errors import CheckpointError, CheckpointNotFoundError

T = TypeVar("T")

ATTEMPTS = 4
BACKOFF: Callable[[Any], float] = tenacity.wait_exponential(0.25, exp_base=4)
MAX_WAIT_SECONDS = 300  # however long a server asks for
MAX_HELD_BYTES = 4 << 20  # of a file that can only be had whole, unless it is JSON


def web_path(url: str) -> CheckpointPath:
    # An escaped URL keeps its spelling, which a signature may cover.
    return WebPath(str(URL(url, encoded="%" in url)), {})


@dataclass(frozen=True)
class _Answer:
    path: str  # of the URL, after any redirection
    version: tuple[int | None, str | None]  # the file's size, and its tag or time
    start: int | None  # where the body lies in the file; None if the server sends all of it
    body: bytes


class WebPath(CheckpointPath):
    def __init__(self, url: str, known: dict[str, WebPath]) -> None:
        self._url, self._known = url, known
        self._path = urlsplit(url).path or "/"

    def __str__(self) -> str:
        return unquote(public(self._url))

    def is_file(self) -> bool:
        return self._first is not None and not self._first.path.endswith("/")

    def is_folder(self) -> bool:
        # A web server need not show its folders, so what is no file may be one.
        return not self.is_file()

    def names(self) -> list[str]:
        return self._names if self.is_folder() else []

    @property
    def parent(self) -> WebPath:
        return self._at(posixpath.dirname(self._path.rstrip("/")).rstrip("/") + "/")

    @property
    def size(self) -> int:
        if self._first is None or not self.is_file():
            self._require_access()
            raise CheckpointNotFoundError(f"{self} does not exist.")
        size = self._first.version[0]
        return len(self._whole) if self._first.start is None or size is None else size

    @property
    def _version(self) -> object:
        return self._url, self._first and self._first.version, self.head

    def _require_access(self) -> None:
        landing = self._first or self._at(self._path.rstrip("/") + "/")._page
        if landing and not landing.path.endswith(self._path.rstrip("/") + "/"):
            raise CheckpointError(
                f"Access to {self} is denied: the server redirects to {landing.path!r}, probably "
                "to sign in. Use a signed URL, or download the checkpoint."
            )

    def _child(self, relative: str) -> WebPath:
        return self._at(posixpath.join(self._path, quote(relative)))

    def _at(self, path: str) -> WebPath:
        url = urlunsplit(urlsplit(self._url)._replace(path=path))
        return self._known.setdefault(url, WebPath(url, self._known))

    @cached_property
    def _first(self) -> _Answer | None:
        """The first answer settles which version of the file is read."""
        return None if self._path.endswith("/") else self._page

    @cached_property
    def _page(self) -> _Answer | None:
        with suppress(CheckpointNotFoundError):
            return self._get(range(HEAD_BYTES))
        return None

    @cached_property
    def _names(self) -> list[str]:
        """The links of an index page, if the server has one."""
        page = self._at(self._path.rstrip("/") + "/")._url
        with explained(self):
            try:
                links = _retried(partial(_filesystem().ls, page, detail=False))
            except (FileNotFoundError, aiohttp.ClientResponseError) as error:
                if _may_pass(error):
                    raise
                return []
        inside = (link.removeprefix(page.rstrip("/") + "/").removeprefix("./") for link in links)
        names = (unquote(name.rstrip("/")) for name in inside if not re.search("[?#]", name))
        return sorted({name for name in names if "/" not in name} - {"", ".", ".."})

    @cached_property
    def _whole(self) -> bytes:
        """From a server that ignores ranges, or that has the file compressed."""
        limit = MAX_JSON_BYTES if self._path.endswith(".json") else MAX_HELD_BYTES
        if len(body := self._get(None, limit + 1).body) > limit:
            raise CheckpointError(f"The server of {self} ignores range requests. Download it.")
        return body

    def _read_into(self, offset: int, buffer: memoryview) -> None:
        read_by_requests(self, self._fetch, offset, buffer)

    def _fetch(self, offset: int, size: int) -> bytes:
        first = self._first
        if first is None or first.start is None or first.version[0] is None:
            return self._whole[offset : offset + size]
        if offset + size <= len(first.body):
            return first.body[offset : offset + size]
        answer = self._get(range(offset, offset + size))
        if answer.start is not None and answer.version != first.version:
            raise changed(self)
        if answer.start != offset:
            raise CheckpointError(
                f"The server of {self} sent another range than it was asked for. The file may "
                "have been replaced: open it again, or download it."
            )
        return answer.body

    def _get(self, span: range | None, limit: int = 0) -> _Answer:
        with explained(self):
            filesystem = _filesystem()
            request = partial(_request, filesystem, self._url, span, len(span) if span else limit)
            answer: _Answer = _retried(partial(sync, filesystem.loop, request))
            return answer


def _filesystem() -> Any:
    """fsspec keeps one for each process, so a checkpoint that was opened before ``fork`` works."""
    timeout = aiohttp.ClientTimeout(None, None, TIMEOUT_SECONDS, TIMEOUT_SECONDS)
    options = {"timeout": timeout, "trust_env": True, "requote_redirect_url": False}
    return fsspec.filesystem("http", client_kwargs=options, encoded=True, use_listings_cache=False)


async def _request(filesystem: Any, url: str, span: range | None, limit: int) -> _Answer:
    session = await filesystem.set_session()
    asked = {"Accept-Encoding": "identity"}
    if span:
        asked["Range"] = f"bytes={span[0]}-{span[-1]}"
    async with session.get(URL(url, encoded=True), headers=asked) as response:
        if response.status in (404, 410):
            raise FileNotFoundError
        if response.status != 416:  # An empty file has no first byte.
            response.raise_for_status()
        headers = response.headers
        sent = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", headers.get("Content-Range", ""))
        if headers.get("Content-Encoding", "identity") != "identity":
            sent = None  # The range counts compressed bytes.
        body = bytearray()
        while (sent or not span) and (part := await response.content.read(limit - len(body))):
            body += part
        start, size = (int(sent[1]), int(sent[2])) if sent else (None, None)
        tag = headers.get("ETag", headers.get("Last-Modified"))
        return _Answer(response.url.raw_path, (size, tag), start, bytes(body))


def _retried(request: Callable[[], T]) -> T:
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_may_pass),
        stop=tenacity.stop_after_attempt(ATTEMPTS),
        wait=lambda state: min(max(BACKOFF(state), _asked_wait(state)), MAX_WAIT_SECONDS),
        reraise=True,
    )
    return retrying(request)


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, aiohttp.ClientResponseError):
        return error.status in (408, 429) or error.status >= 500
    return isinstance(error, aiohttp.ClientError | fsspec.FSTimeoutError)


def _asked_wait(state: tenacity.RetryCallState) -> float:
    headers = getattr(state.outcome and state.outcome.exception(), "headers", None) or {}
    asked = headers.get("Retry-After", "0")
    if asked.isdecimal():
        return int(asked)
    with suppress(ValueError):
        return parsedate_to_datetime(asked).timestamp() - time.time()
    return 0

"""Files behind fsspec URLs, read by range requests."""

from __future__ import annotations

import posixpath
import re
import time
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, unquote, urlsplit, urlunsplit

from hyperinit.checkpoint.io.paths import CheckpointPath, changed
from hyperinit.checkpoint.io.ranges import REQUEST_BYTES
from hyperinit.core.errors import CheckpointError, CheckpointNotFoundError

T = TypeVar("T")

RETRY_SECONDS = (0.25, 1.0, 4.0)  # the waits between attempts
TIMEOUT_SECONDS = 60  # of silence from a web server


def remote_path(url: str) -> CheckpointPath:
    try:
        import fsspec

        if url.startswith(("http://", "https://")):
            import aiohttp

            timeout = aiohttp.ClientTimeout(None, None, TIMEOUT_SECONDS, TIMEOUT_SECONDS)
            options = {"timeout": timeout, "trust_env": True}
            return WebPath(fsspec.filesystem("http", client_kwargs=options), url)
        filesystem, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError, OSError) as error:
        advice = " URLs need `pip install fsspec aiohttp`." * isinstance(error, ImportError)
        raise CheckpointError(f"{_public(url)} cannot be opened: {error}.{advice}") from error
    return RemotePath(filesystem, path)


def _public(url: str) -> str:
    """Without the password and the query, which may be a signature: messages end up in logs."""
    start, slashes, rest = url.partition("?")[0].partition("://")
    host, slash, path = rest.partition("/")
    return start + slashes + host.rpartition("@")[2] + slash + path


class RemotePath(CheckpointPath):
    """A path in any of fsspec's file systems."""

    def __init__(self, filesystem: Any, path: str) -> None:
        self._filesystem, self._path = filesystem, path

    def __str__(self) -> str:
        return _public(self._filesystem.unstrip_protocol(self._path))

    def is_file(self) -> bool:
        return self._info.get("type") == "file"

    def is_folder(self) -> bool:
        return self._info.get("type") == "directory"

    def names(self) -> list[str]:
        return self._names if self.is_folder() else []

    @property
    def parent(self) -> RemotePath:
        return RemotePath(self._filesystem, posixpath.dirname(self._path.rstrip("/")))

    @property
    def size(self) -> int:
        if not self.is_file():
            raise CheckpointNotFoundError(f"{self} does not exist.")
        if self._info.get("size") is None:
            raise CheckpointError(f"The server does not tell the size of {self}. Download it.")
        return int(self._info["size"])

    @cached_property
    def _info(self) -> dict[str, Any]:
        try:
            return self._patiently(self._describe)
        except CheckpointNotFoundError:
            return {}

    def _describe(self) -> dict[str, Any]:
        self._filesystem.invalidate_cache(self._path)
        return dict(self._filesystem.info(self._path))

    @cached_property
    def _names(self) -> list[str]:
        paths = self._patiently(lambda: self._filesystem.ls(self._path, detail=False))
        return sorted({posixpath.basename(path.rstrip("/")) for path in paths})

    def _child(self, relative: str) -> RemotePath:
        return RemotePath(self._filesystem, posixpath.join(self._path, relative))

    def _read_into(self, offset: int, buffer: memoryview) -> None:
        def fetch(start: int) -> None:
            part = buffer[start : start + REQUEST_BYTES]
            data = self._fetch(offset + start, len(part))
            if len(data) != len(part):
                raise OSError(f"{len(data)} bytes arrived instead of {len(part)}")
            part[:] = data

        for start in range(0, len(buffer), REQUEST_BYTES):
            self._patiently(partial(fetch, start))

    def _fetch(self, offset: int, size: int) -> bytes:
        data: bytes = self._filesystem.cat_file(self._path, start=offset, end=offset + size)
        return data

    def _patiently(self, request: Callable[[], T]) -> T:
        waits = iter(RETRY_SECONDS)
        while True:
            try:
                return request()
            except CheckpointError:
                raise
            except FileNotFoundError:
                raise CheckpointNotFoundError(f"{self} does not exist.") from None
            except Exception as error:  # Each file system has errors of its own.
                if isinstance(error, PermissionError) or (wait := next(waits, None)) is None:
                    cause = re.sub(r"\w+://\S+", lambda url: _public(url[0]), str(error))
                    raise CheckpointError(
                        f"{self} cannot be read: {type(error).__name__}: {cause}. Check the "
                        "address, your access and the connection."
                    ) from error
                time.sleep(wait)


class Answer(NamedTuple):
    """What a web server sent. ``path`` is the URL's, after any redirection."""

    status: int
    path: str
    headers: Mapping[str, str]
    body: bytes


class WebPath(RemotePath):
    """HTTP through fsspec's session.

    fsspec's own calls take every failure for a missing file, and do not check that a server
    answered with the range that was asked for, or from the same file.
    """

    def __str__(self) -> str:
        return unquote(_public(self._path))

    def is_folder(self) -> bool:
        # A web server need not show its folders, so what is no file may be one.
        return not self.is_file()

    @property
    def parent(self) -> WebPath:
        return self._at(posixpath.dirname(urlsplit(self._path).path.rstrip("/")) + "/")

    def _child(self, relative: str) -> WebPath:
        return self._at(posixpath.join(urlsplit(self._path).path or "/", quote(relative)))

    def _at(self, path: str) -> WebPath:
        return WebPath(self._filesystem, urlunsplit(urlsplit(self._path)._replace(path=path)))

    @cached_property
    def _names(self) -> list[str]:
        """The links of an index page, if the server has one."""
        page = self._at(urlsplit(self._path).path.rstrip("/") + "/")
        try:
            body = page._patiently(lambda: page._get(None, 16 << 20)).body
        except CheckpointError:
            return []
        links = re.findall(r'href="(?:\./)?([^"/?#:]+)/?"', body.decode(errors="replace"))
        return sorted({unquote(link) for link in links} - {".", ".."})

    def _describe(self) -> dict[str, Any]:
        if urlsplit(self._path).path[-1:] in ("", "/"):
            return {"type": "directory"}
        answer = self._get("bytes=0-0", 1)
        if answer.path.endswith("/"):
            return {"type": "directory"}
        return {"type": "file", **_version(answer)}

    def _fetch(self, offset: int, size: int) -> bytes:
        wanted = f"{offset}-{offset + size - 1}"
        # A server that ignores ranges sends the whole file, which will do if it is small.
        whole = self.size if self.size <= REQUEST_BYTES else 0
        answer = self._get(f"bytes={wanted}", max(size, whole))
        if any(self._info[key] != value for key, value in _version(answer).items()):
            raise changed(self)
        if answer.status == 200 and whole:
            return answer.body[offset : offset + size]
        if not answer.headers.get("Content-Range", "").startswith(f"bytes {wanted}/"):
            raise CheckpointError(f"The server of {self} ignores range requests. Download it.")
        return answer.body

    def _get(self, span: str | None, limit: int) -> Answer:
        headers = {"Accept-Encoding": "identity", **({"Range": span} if span else {})}
        answer = self._request(headers, limit)
        _check_status(answer.status)
        return answer

    def _request(self, headers: dict[str, str], limit: int) -> Answer:
        """With at most ``limit`` bytes of the body."""
        from fsspec.asyn import sync
        from yarl import URL

        async def get() -> Answer:
            session = await self._filesystem.set_session()
            url = URL(self._path, encoded="%" in self._path)  # Signatures cover the spelling.
            async with session.get(url, headers=headers) as response:
                parts, left = [], limit
                while left and (part := await response.content.read(left)):
                    parts.append(part)
                    left -= len(part)
                return Answer(response.status, response.url.path, response.headers, b"".join(parts))

        answer: Answer = sync(self._filesystem.loop, get)
        return answer


def _check_status(status: int) -> None:
    if status in (404, 410):
        raise FileNotFoundError
    if status in (408, 429) or status >= 500:
        raise ConnectionError(f"HTTP status {status}")
    if status >= 400 and status != 416:  # An empty file has no first byte.
        raise PermissionError(f"HTTP status {status}")


def _version(answer: Answer) -> dict[str, Any]:
    headers = answer.headers
    total = headers.get("Content-Range", headers.get("Content-Length", "")).rpartition("/")[2]
    return {"size": int(total) if total.isdigit() else None, "version": headers.get("ETag")}

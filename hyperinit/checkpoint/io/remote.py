"""Files behind fsspec URLs, read by range. Each file system does its own retrying."""

from __future__ import annotations

import os
import posixpath
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

from hyperinit.checkpoint.io.paths import CheckpointPath, changed
from hyperinit.checkpoint.io.ranges import REQUEST_BYTES
from hyperinit.core.errors import CheckpointError, CheckpointNotFoundError, HyperinitError
from hyperinit.core.filling.workers import abandonable

TIMEOUT_SECONDS = 60  # of silence from a web server

# What file systems call the properties that change with a file. Not all of ``info``, which
# ``ukey`` hashes: some put the time of the last access there.
_VERSION_KEYS = (
    *("size", "ETag", "etag", "generation", "CRC", "ino", "created"),
    *("mtime", "LastModified", "last_modified", "modificationTime", "modify"),
)


def remote_path(url: str) -> CheckpointPath:
    store = _Store(url)
    with explained(public(url)):
        return store.at(store.connection[1])


def public(url: str) -> str:
    """Without the password and the query, which may be a signature: messages end up in logs."""
    start, slashes, rest = url.partition("?")[0].partition("://")
    host, slash, path = rest.partition("/")
    return start + slashes + host.rpartition("@")[2] + slash + path


@contextmanager
def explained(path: object) -> Iterator[None]:
    try:
        yield
    except (HyperinitError, MemoryError):
        raise
    except FileNotFoundError:
        raise CheckpointNotFoundError(f"{path} does not exist.") from None
    except ImportError as error:
        raise CheckpointError(
            f"{path} cannot be opened: {error}. URLs need `pip install fsspec aiohttp tenacity`."
        ) from error
    except Exception as error:  # Each file system has errors of its own.
        cause = re.sub(r"\w+://\S+", lambda url: public(url[0]), str(error))
        raise CheckpointError(
            f"{path} cannot be read: {type(error).__name__}: {cause}. Check the address, your "
            "access and the connection."
        ) from error


def read_by_requests(
    file: CheckpointPath, fetch: Callable[[int, int], bytes], offset: int, buffer: memoryview
) -> None:
    """Fill a buffer. ``fetch(offset, size)`` may give fewer bytes than it was asked for."""
    while buffer:
        size = min(len(buffer), REQUEST_BYTES)
        data = abandonable(partial(fetch, offset, size))
        if not 0 < len(data) <= size:
            raise CheckpointError(f"{file} cannot be read: {len(data)} bytes arrived for {size}.")
        buffer[: len(data)] = data
        offset, buffer = offset + len(data), buffer[len(data) :]


class _Store:
    """The file system of one opened checkpoint, and one object for each of its paths."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._paths: dict[str, RemotePath] = {}
        self._connections: dict[int, tuple[Any, str, threading.Lock]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Store, (self.url,)

    def at(self, path: str) -> RemotePath:
        return self._paths.setdefault(path, RemotePath(self, path))

    @property
    def connection(self) -> tuple[Any, str, threading.Lock]:
        """A process's own: after ``fork``, it would share sockets and file positions."""
        if (process := os.getpid()) not in self._connections:
            from fsspec.core import url_to_fs

            filesystem, path = url_to_fs(self.url, skip_instance_cache=True)
            self._connections.setdefault(process, (filesystem, path, threading.Lock()))
        return self._connections[process]

    @contextmanager
    def filesystem(self) -> Iterator[Any]:
        """Only asynchronous ones are made for several requests at once. tar has one handle."""
        filesystem, _, lock = self.connection
        with nullcontext() if filesystem.async_impl else lock:
            yield filesystem


class RemotePath(CheckpointPath):
    """A path in any of fsspec's file systems."""

    def __init__(self, store: _Store, path: str) -> None:
        self._store, self._path = store, path

    def __str__(self) -> str:
        return public(self._store.connection[0].unstrip_protocol(self._path))

    def is_file(self) -> bool:
        return self._info.get("type") == "file"

    def is_folder(self) -> bool:
        return self._info.get("type") == "directory"

    def names(self) -> list[str]:
        return self._names if self.is_folder() else []

    @property
    def parent(self) -> RemotePath:
        return self._store.at(posixpath.dirname(self._path.rstrip("/")))

    @property
    def size(self) -> int:
        if not self.is_file():
            raise CheckpointNotFoundError(f"{self} does not exist.")
        if self._info.get("size") is None:
            raise CheckpointError(f"The server does not tell the size of {self}. Download it.")
        return int(self._info["size"])

    @cached_property
    def _info(self) -> dict[str, Any]:
        return self._describe()

    @property
    def _version(self) -> object:
        # The name leaves out the archive or the host that the file is in.
        return self._store.url, [str(self._info.get(key)) for key in _VERSION_KEYS], self.head

    def _describe(self) -> dict[str, Any]:
        with explained(self), self._store.filesystem() as filesystem:
            filesystem.invalidate_cache(self._path)
            try:
                return dict(filesystem.info(self._path))
            except FileNotFoundError:
                return {}

    @cached_property
    def _names(self) -> list[str]:
        with explained(self), self._store.filesystem() as filesystem:
            paths = filesystem.ls(self._path, detail=False)
        return sorted({posixpath.basename(path.rstrip("/")) for path in paths})

    def _child(self, relative: str) -> RemotePath:
        return self._store.at(posixpath.join(self._path, relative))

    def _read_into(self, offset: int, buffer: memoryview) -> None:
        before = self._info
        try:
            read_by_requests(self, self._fetch, offset, buffer)
        except CheckpointError:
            self._check_unchanged(before)  # The better explanation, if it applies.
            raise
        self._check_unchanged(before)

    def _check_unchanged(self, before: dict[str, Any]) -> None:
        now = abandonable(self._describe)
        # A listing and a request for one file may report different properties.
        if not now or any(now[k] != before[k] for k in _VERSION_KEYS if k in now and k in before):
            raise changed(self)

    def _fetch(self, offset: int, size: int) -> bytes:
        with explained(self), self._store.filesystem() as filesystem:
            return bytes(filesystem.cat_file(self._path, start=offset, end=offset + size))

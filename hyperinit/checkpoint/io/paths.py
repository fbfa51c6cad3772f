"""Files and folders, as formats see them: wherever they are, they are read by byte range."""

from __future__ import annotations

import io
import mmap
import os
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, BinaryIO

from hyperinit.core.errors import CheckpointError, CheckpointNotFoundError

HEAD_BYTES = 4096

_NO_NAME = re.compile(r"|\.\.|[A-Za-z]:.*|.*\0.*", re.DOTALL)  # C: would start a path on Windows.

_held: ContextVar[tuple[tuple[CheckpointPath, int, bytes], ...]] = ContextVar("held", default=())


class DamageError(CheckpointError):
    """A file breaks its format's rules."""

    def __init__(self, message: str, file: object = None) -> None:
        super().__init__(message)
        self.file = file


class CheckpointPath(ABC):
    """A file or folder, local or remote. ``str`` gives its name for messages."""

    _may_download = False  # Whether `_will_read` does anything.

    @property
    def name(self) -> str:
        """The last segment."""
        return os.path.basename(str(self).rstrip("/"))

    @abstractmethod
    def is_file(self) -> bool: ...

    @abstractmethod
    def is_folder(self) -> bool: ...

    @abstractmethod
    def names(self) -> list[str]:
        """What a folder holds, sorted. Empty for a file, and where a server does not tell."""

    def __truediv__(self, relative: str) -> CheckpointPath:
        """A path inside this folder. Names come from files, so none may lead out of it."""
        segments = [each for each in relative.replace("\\", "/").split("/") if each != "."]
        if not segments or any(map(_NO_NAME.fullmatch, segments)):
            raise CheckpointError(
                f"The checkpoint in {self} names the file {relative[:200]!r}, which is not a path "
                "inside that folder. Only files inside it are read."
            )
        return self._child("/".join(segments))

    @property
    @abstractmethod
    def parent(self) -> CheckpointPath: ...

    @property
    @abstractmethod
    def size(self) -> int:
        """A file's length in bytes, when it was first looked at."""

    def read(self, offset: int, size: int) -> bytes:
        """Exactly these bytes of a file."""
        self._require(offset, size)
        buffer = bytearray(size)
        if size:
            self._header_into(offset, memoryview(buffer))
        return bytes(buffer)

    def _header_into(self, offset: int, buffer: memoryview) -> None:
        for file, start, data in _held.get():
            if file is self and start <= offset <= start + len(data) - len(buffer):
                buffer[:] = data[offset - start : offset - start + len(buffer)]
                return
        self._read_into(offset, buffer)

    @cached_property
    def head(self) -> bytes:
        """Up to 4,096 bytes from a file's start. Empty for a folder."""
        return self.read(0, min(self.size, HEAD_BYTES)) if self.is_file() else b""

    @property
    def _local(self) -> LocalPath | None:
        """The file on this machine that has the bytes."""
        return None

    @property
    def _version(self) -> object:
        """With its name and size, what tells two processes that they have the same bytes."""
        return self.head

    def _will_read(self, size: int, *, now: bool) -> None:  # noqa: B027
        """Notice of a read of values, in a plan or as it begins. A store may download the file."""

    def _require_unchanged(self) -> None:
        """Raise if a file is known to have changed, without asking a server."""
        if local := self._local:
            local.check_unchanged()

    def _require_access(self) -> None:  # noqa: B027
        """Raise if the path only seems to be absent or empty, because a server hides it."""

    def _require(self, offset: int, size: int) -> None:
        if offset < 0 or size < 0:
            raise DamageError(f"{self} is damaged: it gives a negative offset or length.", self)
        if offset + size > self.size:
            raise cut_off(self, offset + size)

    @abstractmethod
    def _child(self, relative: str) -> CheckpointPath: ...

    @abstractmethod
    def _read_into(self, offset: int, buffer: memoryview) -> None:
        """Fill all of a non-empty buffer of bytes. Called from several threads."""

    def __format__(self, spec: str) -> str:
        """For messages: a name may hold characters that would control a terminal."""
        return format("".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(self)), spec)

    def __repr__(self) -> str:
        return f"<CheckpointPath {self}>"


class LocalPath(CheckpointPath):
    """Holds no descriptor: each read opens the file, and checks that it is still the same."""

    def __init__(self, path: str) -> None:
        # Links stay unresolved: in the Hugging Face cache, a file's siblings are beside its link.
        self.path = path if os.path.isabs(path) else os.path.join(os.getcwd(), path)

    def __str__(self) -> str:
        return self.path

    def is_file(self) -> bool:
        return os.path.isfile(self.path)

    def is_folder(self) -> bool:
        return os.path.isdir(self.path)

    def names(self) -> list[str]:
        with self._explained():
            return sorted(os.listdir(self.path)) if self.is_folder() else []

    @property
    def parent(self) -> LocalPath:
        return LocalPath(os.path.dirname(self.path))

    @property
    def size(self) -> int:
        return self._identity[0]

    @cached_property
    def _identity(self) -> tuple[int, int, int]:
        return _identity_of(self._status)

    @cached_property
    def _status(self) -> os.stat_result:
        with self._explained():
            status = os.stat(self.path)
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"{self} is not a regular file, so it cannot be read by range.")
        return status

    @property
    def _version(self) -> object:
        # Two nodes may hold other weights under one name. No copying tool can preserve the ctime.
        return self._status.st_mtime_ns, self._status.st_ctime_ns, self.head

    @property
    def _local(self) -> LocalPath:
        return self

    def _child(self, relative: str) -> LocalPath:
        return LocalPath(os.path.join(self.path, *relative.split("/")))

    def _read_into(self, offset: int, buffer: memoryview) -> None:
        with self._explained(), open(self.path, "rb", buffering=0) as file:
            file.seek(offset)
            while buffer and (count := file.readinto(buffer)):
                buffer = buffer[count:]
            self._check_unchanged(file, cut_short=bool(buffer))

    def map(self, offset: int, size: int, *, writable: bool = False) -> memoryview | None:
        """A range, mapped for as long as it is referred to. ``None`` where that is impossible.

        Writes go to private copies of the pages.
        """
        skipped = offset % mmap.ALLOCATIONGRANULARITY
        access = mmap.ACCESS_COPY if writable else mmap.ACCESS_READ
        with self._explained(), open(self.path, "rb", buffering=0) as file:
            self._check_unchanged(file)  # Touching a page past the end would kill the process.
            try:
                pages = mmap.mmap(
                    file.fileno(), skipped + size, access=access, offset=offset - skipped
                )
            except (OSError, ValueError):
                return None
        return memoryview(pages)[skipped:]

    def check_unchanged(self) -> None:
        """Raise unless this is still the file that was opened."""
        with self._explained():
            if _identity_of(os.stat(self.path)) != self._identity:
                raise changed(self)

    def _check_unchanged(self, file: io.FileIO, cut_short: bool = False) -> None:
        if cut_short or _identity_of(os.fstat(file.fileno())) != self._identity:
            raise changed(self)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except FileNotFoundError:
            link = " It is a link to a file that is gone." if os.path.islink(self.path) else ""
            raise CheckpointNotFoundError(f"{self} does not exist.{link}") from None
        except OSError as error:
            raise CheckpointError(f"{self} cannot be read: {error.strerror}.") from error


def _identity_of(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ino


def cut_off(file: CheckpointPath, needed: int) -> CheckpointError:
    return DamageError(
        f"{file} is cut off or damaged: it has {file.size} bytes, and its contents need {needed}. "
        "Copy or download it again.",
        file,
    )


def changed(path: CheckpointPath) -> CheckpointError:
    return CheckpointError(
        f"{path} was changed or replaced after it was opened. Open it again once nothing writes it."
    )


@contextmanager
def holding_ends(file: CheckpointPath, span: range) -> Iterator[None]:
    """Fetch both ends of a range once, for a parser on this thread that reads many bits of them."""
    ends = [span] if len(span) <= 2 * HEAD_BYTES else [span[:HEAD_BYTES], span[-HEAD_BYTES:]]
    token = _held.set(tuple((file, end.start, file.read(end.start, len(end))) for end in ends))
    try:
        yield
    finally:
        _held.reset(token)


def stream(file: CheckpointPath, start: int = 0, size: int | None = None) -> BinaryIO:
    """A range of a file, by default all of it, as a buffered file object for parsers."""
    size = file.size - start if size is None else size
    file._require(start, size)
    return io.BufferedReader(_Stream(file, start, size), 8 << 10 if file._local else 64 << 10)


class _Stream(io.RawIOBase):
    def __init__(self, file: CheckpointPath, start: int, size: int) -> None:
        self._file, self._start, self._size, self._position = file, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("an offset lies before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._size - self._position))
        if count:
            self._file._header_into(self._start + self._position, memoryview(buffer)[:count])
        self._position += count
        return count

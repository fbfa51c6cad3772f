"""A compressed member of a zip archive, as a file that can be read by range."""

from __future__ import annotations

import bisect
import threading
import zlib
from typing import Any, NamedTuple

from hyperinit.checkpoint.io.damage import damaged, parsing
from hyperinit.checkpoint.io.paths import CheckpointPath

_STEP_BYTES = 256 << 10
_MAX_RATIO = 1032  # No deflate stream expands further.
# Each bookmark holds a window of 32 KiB, so they take under 1% of what was read.
_BOOKMARK_BYTES = 8 << 20


class _Bookmark(NamedTuple):
    produced: int
    consumed: int
    crc: int
    inflater: Any


class Deflated(CheckpointPath):
    """A stream can only be inflated from its start, so reading leaves bookmarks to resume from."""

    def __init__(
        self, archive: CheckpointPath, name: str, packed: range, size: int, crc: int
    ) -> None:
        if size > _MAX_RATIO * len(packed):
            raise damaged(archive, f"its {name!r} cannot have {size} bytes")
        self._archive, self._member, self._packed, self._size = archive, name, packed, size
        self._crc = crc
        self._bookmarks: list[_Bookmark] = []
        self._lock = threading.Lock()

    def __str__(self) -> str:
        return f"{self._archive} ({self._member!r})"

    def is_file(self) -> bool:
        return True

    def is_folder(self) -> bool:
        return False

    def names(self) -> list[str]:
        return []

    @property
    def parent(self) -> CheckpointPath:
        return self._archive.parent

    @property
    def size(self) -> int:
        return self._size

    @property
    def _version(self) -> object:
        return self._archive._version

    def _child(self, relative: str) -> CheckpointPath:
        return self._archive._child(relative)

    def _read_into(self, offset: int, buffer: memoryview) -> None:
        with self._lock, parsing(self._archive, "a zip archive"):
            earlier = bisect.bisect(self._bookmarks, offset, key=lambda mark: mark.produced)
            if earlier:
                produced, consumed, crc, inflater = self._bookmarks[earlier - 1]
                inflater = inflater.copy()
            else:
                produced, consumed, crc, inflater = 0, 0, 0, zlib.decompressobj(-zlib.MAX_WBITS)
            while produced < offset + len(buffer):
                unread = inflater.unconsumed_tail
                if not unread:
                    part = self._packed[consumed : consumed + _STEP_BYTES]
                    unread = self._archive.read(part.start, len(part))
                    consumed += len(part)
                data = inflater.decompress(unread, _STEP_BYTES)
                if not data and (inflater.eof or not unread):
                    raise damaged(self._archive, f"its {self._member!r} ends too early")
                wanted = data[max(offset - produced, 0) : offset + len(buffer) - produced]
                place = max(produced - offset, 0)
                buffer[place : place + len(wanted)] = wanted
                produced, crc = produced + len(data), zlib.crc32(data, crc)
                if produced >= self._size and self._crc not in (0, crc):
                    raise damaged(self._archive, f"the checksum of its {self._member} is wrong")
                if produced // _BOOKMARK_BYTES > len(self._bookmarks):
                    self._bookmarks.append(_Bookmark(produced, consumed, crc, inflater.copy()))

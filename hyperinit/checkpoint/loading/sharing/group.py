"""Keeps the ranks in step, so that none waits for a message that another will never send.

Each exchange starts with a meeting, at which a rank states its needs, says that it has finished,
or reports its failure. A rank that has finished goes on attending until all have.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from hyperinit.checkpoint.io.needs import Run
from hyperinit.checkpoint.loading.sharing.stripes import Stripe, stated, stripes_for
from hyperinit.core import errors
from hyperinit.core.dtypes import Array
from hyperinit.core.errors import BackendError, HyperinitError
from hyperinit.core.filling.backend import Backend

_ALIGNMENT = 8  # Some frameworks send only floats.
_NOTHING, _INTACT, _FAILED = range(3)  # in a message's last byte


class Group:
    def __init__(self, backend: Backend, size: int) -> None:
        self._backend, self.size, self.rank = backend, size, backend.rank() or 0
        self._is_over = False  # All know of a failure, or the connection is lost.
        self._awaited: list[Stripe] = []  # last first: the broadcasts that the others will make

    def agree(self, needs: Iterable[tuple[str, Iterable[Run]]]) -> list[Stripe]:
        """Who sends what. Each stripe must then be passed to `exchange`, in order."""
        self._meet({"needs": stated(needs, self.size)})
        return self._awaited[::-1]

    def exchange(self, message: Array | None) -> Array:
        """The next stripe's bytes. Its reader gives them, in the result of `message_for`."""
        stripe = self._awaited[-1]
        message = message_for(stripe) if message is None else message
        if not self._broadcast(message, _INTACT):
            self._meet({})  # This raises the reader's error.
            raise BackendError(f"Rank {stripe.reader} stopped before it had sent its part.")
        return message[: stripe.size]

    def _broadcast(self, message: Array, state: int) -> bool:
        reader = self._awaited.pop().reader
        message[-1] = state if reader == self.rank else _NOTHING
        with self._connection():
            self._backend._broadcast(message, reader)
            if message[-1] not in (_INTACT, _FAILED):
                raise ConnectionError(f"The broadcast from rank {reader} did not arrive.")
        if message[-1] != _INTACT:
            self._awaited = []
        return bool(message[-1] == _INTACT)

    def _meet(self, own: dict[str, Any]) -> bool:
        """Return whether any rank still has work."""
        while self._awaited:  # This rank has failed or finished, and tells so if it was to read.
            self._broadcast(message_for(self._awaited[-1]), _FAILED)
        with self._connection():
            said = [*map(unpacked, self._backend._all_gather(packed(own)) or ())]
        for rank, each in enumerate(said):
            if "error" in each:
                self._is_over = True
                if "error" in own:
                    return False
                kind = getattr(errors, each["kind"], None)
                is_ours = isinstance(kind, type) and issubclass(kind, HyperinitError)
                cause = each["error"] if is_ours else f"{each['kind']}: {each['error']}"
                raise (kind if kind and is_ours else BackendError)(f"Rank {rank} failed. {cause}")
        self._awaited = stripes_for([each.get("needs", {}) for each in said])[::-1]
        return any("needs" in each for each in said)

    @contextmanager
    def _connection(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._is_over = True
            if isinstance(error, HyperinitError):
                raise
            raise BackendError(
                f"Rank {self.rank} lost touch with the others, all of which must call with "
                f"share=True. {type(error).__name__}: {error}"
            ) from error


def packed(statement: dict[str, Any]) -> bytes:
    return zlib.compress(json.dumps(statement).encode(), 1)


def unpacked(data: bytes) -> dict[str, Any]:
    """With arrays for the needs: as lists, a thousand ranks' would take much memory."""
    said: dict[str, Any] = json.loads(zlib.decompress(data))
    if "needs" in said:
        said["needs"] = {file: np.array(runs, np.int64) for file, runs in said["needs"].items()}
    return said


def message_for(stripe: Stripe) -> Array:
    return np.empty(stripe.size // _ALIGNMENT * _ALIGNMENT + _ALIGNMENT, np.uint8)


@contextmanager
def together(backends: Iterable[Backend]) -> Iterator[Group | None]:
    """The first backend's group, in which a failure on any rank is raised on all.

    ``None`` if this process is alone.
    """
    sizes = ((backend, len(backend._all_gather(b"") or ())) for backend in backends)
    group = next((Group(backend, size) for backend, size in sizes if size > 1), None)
    if group is None:
        yield None
        return
    try:
        yield group
    except Exception as error:
        if not group._is_over:
            with suppress(BackendError):  # This rank's own error says more than a lost connection.
                group._meet({"kind": type(error).__name__, "error": str(error)})
        raise
    while group._meet({}):
        pass

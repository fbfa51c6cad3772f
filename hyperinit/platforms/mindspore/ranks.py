"""This process among the others."""

from __future__ import annotations

import os

import numpy as np
from mindspore import Tensor, communication, ops

from hyperinit.core.dtypes import Array


def process_rank() -> int | None:
    if communication.GlobalComm.INITED:
        return int(communication.get_rank())
    given = (os.environ.get(name, "") for name in ("RANK_ID", "RANK"))
    return next((int(rank) for rank in given if rank.isdigit()), None)


def all_gather(data: bytes) -> list[bytes] | None:
    if not communication.GlobalComm.INITED:
        return None
    lengths = _gathered(np.array([len(data)], np.int64).view(np.uint8)).view(np.int64)[:, 0]
    rows = _gathered(np.frombuffer(data.ljust(max(lengths.max(), 1)), np.uint8))
    return [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]


def broadcast(message: Array, sender: int) -> None:
    words = message.view(np.float32)  # Nothing computes with them, so every bit arrives.
    words[...] = ops.Broadcast(sender)((Tensor(words),))[0].asnumpy()


def _gathered(raw: Array) -> Array:
    """A row of bytes from each rank. They travel as float32, which every device's library takes."""
    rows: Array = ops.AllGather()(Tensor(raw[None].astype(np.float32))).asnumpy()
    return rows.astype(np.uint8)

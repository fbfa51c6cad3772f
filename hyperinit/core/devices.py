"""One spelling for every framework's devices: "meta", "cpu", "gpu", "gpu:1", "npu:0" and so on."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable

_KINDS = {"cuda": "gpu", "ascend": "npu"}


@functools.cache
def neutral_device(spelling: str) -> str:
    match = re.fullmatch(r"(\w+)(?::(\d+))?", spelling.strip().lower())
    if match is None:
        return spelling
    kind = _KINDS.get(match[1], match[1])
    return kind if match[2] is None or kind in ("cpu", "meta") else f"{kind}:{int(match[2])}"


def is_among(device: str, present: Iterable[str]) -> bool:
    """A device without an index is any one of its kind."""
    return any(device in (each, each.partition(":")[0]) for each in map(neutral_device, present))

"""The random stream's keys and distributions. docs/stream.md specifies every bit."""

from __future__ import annotations

import hashlib
import math
import struct
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from hyperinit.core.errors import UsageError

FLOAT32_MAX = float.fromhex("0x1.fffffep127")


class Key(NamedTuple):
    """The 128 bits that tell one draw from every other."""

    digest: bytes

    @property
    def words(self) -> tuple[int, ...]:
        """Philox's two key words, then its two upper counter words."""
        return struct.unpack("<4I", self.digest)

    @property
    def seed(self) -> int:
        """63 bits for a framework's own generator, where a draw is not portable."""
        return int.from_bytes(self.digest[:8], "little") >> 1


def derive_key(seed: int, name: str, number: int) -> Key:
    """The key of draw ``number`` of the tensor ``name``."""
    message = b""
    for field in (b"%x" % seed, name.encode("utf-8", "surrogatepass"), b"%x" % number):
        message += len(field).to_bytes(8, "little") + field
    return Key(hashlib.sha256(message).digest()[:16])


@dataclass(frozen=True, slots=True)
class Uniform:
    """Even on ``[low, high)``."""

    low: float
    high: float

    def __post_init__(self) -> None:
        if not -FLOAT32_MAX <= self.low <= self.high <= FLOAT32_MAX:
            raise UsageError(f"Cannot draw {self}. Give low <= high, both finite in float32.")

    def __str__(self) -> str:
        return f"uniform({self.low:g}, {self.high:g})"


@dataclass(frozen=True, slots=True)
class Normal:
    """Gaussian, with tails that reach 6.2 standard deviations."""

    mean: float
    std: float

    def __post_init__(self) -> None:
        _check_moments(self)

    def __str__(self) -> str:
        return f"normal({self.mean:g}, {self.std:g})"


@dataclass(frozen=True, slots=True)
class TruncatedNormal:
    """``Normal(mean, std)`` confined to ``[low, high]``: absolute bounds, which may be infinite."""

    mean: float
    std: float
    low: float
    high: float

    def __post_init__(self) -> None:
        _check_moments(self)
        if not max(self.low, -FLOAT32_MAX) <= min(self.high, FLOAT32_MAX):
            raise UsageError(f"Cannot draw {self}. Give low <= high, within reach of float32.")

    def __str__(self) -> str:
        return f"truncated_normal({self.mean:g}, {self.std:g}, {self.low:g}, {self.high:g})"


Distribution: TypeAlias = Uniform | Normal | TruncatedNormal


def _check_moments(normal: Normal | TruncatedNormal) -> None:
    if not (math.fabs(normal.mean) <= FLOAT32_MAX and 0 <= normal.std <= FLOAT32_MAX):
        raise UsageError(f"Cannot draw {normal}. Give a mean and a std >= 0, finite in float32.")

"""What a framework's module in this package provides: a `Framework` named ``FRAMEWORK``."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Tensor:
    """A tensor as its framework reports it, with no help from hyperinit.

    Attributes:
        values: ``None`` if it is still deferred. Nothing may change them afterwards.
        dtype: The framework's name for it, since NumPy may hold the values in a wider one.
        identity: Equal for tied tensors, such as ``id(tensor)``.
        kind: Anything else that must agree, such as the class, and "parameter" or "buffer".
    """

    values: np.ndarray | None
    dtype: str
    trainable: bool
    identity: Hashable
    kind: str = ""


@dataclass(frozen=True)
class Case:
    """One model.

    Attributes:
        build: Ordinary model code, which is called inside and outside a block.
        builds: How often each way. More find smaller faults; large models can afford only three.
        full_size: Builds the model before it was shrunk. It is only deferred, to count its bytes.
    """

    name: str
    build: Callable[[], Any]
    builds: int = 12
    full_size: Callable[[], Any] | None = None


@dataclass(frozen=True)
class Framework:
    """How to build and read one framework's models.

    Attributes:
        seed: Seeds the framework's generator. The sweep seeds NumPy's and Python's.
        tensors: Parameters, buffers and tensor attributes under all their names.
        families: Each lists its cases. One that raises ``ImportError`` is skipped.
        plainly: Surrounds plain construction. It may turn unwritten memory into NaN.
    """

    backend: str
    seed: Callable[[int], object]
    tensors: Callable[[Any], Mapping[str, Tensor]]
    families: Mapping[str, Callable[[], Sequence[Case]]]
    plainly: Callable[[], AbstractContextManager[object]] = nullcontext

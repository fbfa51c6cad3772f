"""NumPy arrays in a pickle, whose bytes lie inside it."""

from __future__ import annotations

import math
import re
import threading
from typing import Any

import numpy as np

from hyperinit.checkpoint.formats.pickles import Global, Instance, Payload, maker_of
from hyperinit.checkpoint.io.damage import damaged, parsing
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.io.ranges import InFile, Unreadable, quantised
from hyperinit.checkpoint.stored.tensors import known_dtype, recipe_of, sizes, stored_at
from hyperinit.core.dtypes import BFLOAT16, Array, DType
from hyperinit.core.layout import boxes
from hyperinit.core.layout.boxes import Box, Shape
from hyperinit.core.random import kernel
from hyperinit.core.recipes.base import Context, Recipe


def array_in(value: Any, file: CheckpointPath, *, from_paddle: bool = False) -> Recipe | None:
    """The array that a value stands for. One of texts, dates or objects is no tensor."""
    maker = maker_of(value, "numpy")
    if maker == "_frombuffer":
        data, described, shape, order = value.args[:4]
        shape = sizes(file, shape)
        if order == "K":  # The shape is that in memory, and a permutation follows.
            axes = sizes(file, value.args[4])
        else:
            axes, shape = _layout(shape, order == "F")
    elif maker == "_reconstruct":
        shape, described, fortran, data = value.state[-4:]
        axes, shape = _layout(sizes(file, shape), fortran)
    elif maker == "_mareconstruct":
        return Unreadable(file, sizes(file, value.state[1]), "a masked array", "Save its filled().")
    else:
        return None
    if sorted(axes) != list(range(len(shape))):
        raise damaged(file, f"an array of shape {shape} has the axes {axes}")
    if (name := _dtype_name(described)) is None:
        return None
    whole = tuple(shape[axis] for axis in axes)
    if described.state[1] == ">":
        return Unreadable(file, whole, f"big-endian {name}", "Save it again on this machine.")
    if (dtype := BFLOAT16 if from_paddle and name == "uint16" else known_dtype(name)) is None:
        if name.startswith(("float96", "float128", "complex", "void")):
            return Unreadable(file, whole, name, "Save it with a dtype that frameworks have.")
        return quantised(file, whole, name)
    return _row_major(data, file, shape, dtype).transpose(axes)


def scalar_in(value: Any, file: CheckpointPath) -> object:
    """The Python number for one of NumPy's, or ``None``."""
    name = _dtype_name(value.args[0]) if maker_of(value, "numpy") == "scalar" else None
    if name is None or (dtype := known_dtype(name)) is None or value.args[0].state[1] == ">":
        return None
    return _row_major(value.args[1], file, (), dtype).compute(Context()).item()


def _layout(shape: Shape, fortran: bool) -> tuple[Shape, Shape]:
    """The permutation that gives the array from its elements in memory, and their shape."""
    step = -1 if fortran else 1
    return tuple(range(len(shape))[::step]), shape[::step]


def _dtype_name(described: Instance) -> str | None:
    code = described.args[0]
    if isinstance(code, Global):  # a type that a package adds to NumPy, such as bfloat16
        return code.name[:40]
    if not isinstance(code, str) or not (match := re.fullmatch(r"([biufcV])(\d{1,6})", code)):
        return None
    kind = {"b": "bool", "i": "int", "u": "uint", "f": "float", "c": "complex", "V": "void"}
    return "bool" if code == "b1" else f"{kind[match[1]]}{8 * int(match[2])}"


def _row_major(data: Any, file: CheckpointPath, shape: Shape, dtype: DType) -> Recipe:
    size = math.prod(shape) * dtype.itemsize
    if isinstance(data, Payload) and data.size == size:
        return recipe_of(stored_at(data.file, data.offset, shape, dtype))
    if not size:
        return recipe_of(stored_at(file, 0, shape, dtype))
    if isinstance(data, str):  # from Python 2
        data = data.encode("utf-8", "surrogateescape").decode("latin-1") if size < 256 else None
    elif isinstance(data, Instance) and maker_of(data, "_codecs") == "encode":
        data = data.args[0]
    else:
        data = None
    if (isinstance(data, str) and len(data) == size) or (
        isinstance(data, Payload) and size <= data.size <= 2 * size
    ):
        return _Latin1(file, shape, dtype, data)
    raise damaged(file, f"an array of shape {shape} does not have {size} bytes")


class _Latin1(InFile):
    """Protocol 2 spells bytes as text of varying width, so the whole array must be read."""

    def __init__(
        self, file: CheckpointPath, shape: Shape, dtype: DType, text: str | Payload
    ) -> None:
        super().__init__(file, shape, dtype)
        self._text = text
        self._lock = threading.Lock()

    def fill(self, box: Box, out: Array, context: Context) -> None:
        with self._lock:
            if self not in context.replayed:
                context.replayed[self] = self._decoded(context)
        kernel.convert(context.replayed[self][boxes.index_of(box)], out)

    def _decoded(self, context: Context) -> Array:
        text = self._text
        context.reads.append(len(text) if isinstance(text, str) else text.size)
        with parsing(self.file, "an array"):
            if isinstance(text, Payload):
                text = text.file.read(text.offset, text.size).decode()
            return np.frombuffer(text.encode("latin-1"), self.dtype).reshape(self.shape)

"""``paddle.save``: a pickle of NumPy arrays, whose bytes lie inside it."""

from __future__ import annotations

import math
import re
import threading
from typing import Any

import numpy as np

from hyperinit.checkpoint.formats.interface import CheckpointFormat
from hyperinit.checkpoint.formats.pickles import (
    Instance,
    Payload,
    PickleReader,
    maker_of,
    starts_a_pickle,
)
from hyperinit.checkpoint.io.damage import damaged, parsing
from hyperinit.checkpoint.io.paths import CheckpointPath, stream
from hyperinit.checkpoint.io.ranges import InFile, Unreadable
from hyperinit.checkpoint.stored.nesting import Keys, flatten
from hyperinit.checkpoint.stored.tensors import StoredTensor, concat, recipe_of, sizes, stored_at
from hyperinit.core.dtypes import BFLOAT16, Array, DType
from hyperinit.core.layout import boxes
from hyperinit.core.layout.boxes import Box, Shape
from hyperinit.core.random import kernel
from hyperinit.core.recipes.base import Context, Recipe

_NAME_TABLE = "StructuredToParameterName@@"
_SLICE_TABLE = "UnpackBigParamInfor@@"


class PaddleSave(CheckpointFormat):
    name = "paddle"

    def recognizes(self, path: CheckpointPath) -> bool:
        return starts_a_pickle(path.head)

    def read(self, path: CheckpointPath) -> dict[Keys, StoredTensor]:
        tree = PickleReader(path, stream(path)).read()
        table = tree if isinstance(tree, dict) else {}
        # Anyone can pickle arrays, so only Paddle's marks prove that they follow its conventions.
        marked = _NAME_TABLE in table or path.name.endswith(".pdparams")

        def tensor_of(value: object) -> StoredTensor | None:
            array = _unwrapped(value)
            saved_by = "paddle" if marked or array is not value else None
            recipe = _array_source(array, path, saved_by)
            return None if recipe is None else StoredTensor(recipe, saved_by)

        slices = table.pop(_SLICE_TABLE, {})
        tensors = flatten(tree, path, tensor_of)
        # Protocols 2 and 3 cannot hold 4 GiB at once, so large arrays come flat and in slices.
        for name, entry in slices.items():
            flat = concat([tensors.pop((part,)) for part in entry["slices"]], 0)
            shape = sizes(path, entry["OriginShape"])
            if flat.shape != (math.prod(shape),) or flat.shape[0] > path.size:
                raise damaged(path, f"the slices of {name!r} do not add up to {shape}")
            tensors[(str(name),)] = StoredTensor(recipe_of(flat).reshape(shape), "paddle")
        return tensors


def _unwrapped(value: Any) -> Any:
    """Outside a state dict, Paddle saves ``tuple((name, array))`` or ``eval("data", ...)``."""
    maker = maker_of(value, "builtins") or maker_of(value, "__builtin__")
    if maker == "tuple" and value.args and len(value.args[0]) == 2:
        return value.args[0][1]
    if maker == "eval" and len(value.args) == 2 and value.args[0] == "data":
        return value.args[1]["data"]
    return value


def _array_source(value: Any, file: CheckpointPath, saved_by: str | None) -> Recipe | None:
    maker = maker_of(value, "numpy")
    if maker == "_reconstruct" and value.args[0].name == "ndarray":
        shape, described, fortran, data = value.state[-4:]
    elif maker == "_frombuffer" and value.args[3] in ("C", "F"):
        data, described, shape = value.args[:3]
        fortran = value.args[3] == "F"
    else:
        return None
    code = described.args[0]
    if not isinstance(code, str) or not re.fullmatch(r"b1|[iu][1248]|f[248]|c8|c16", code):
        return None
    shape = sizes(file, shape)
    if described.state[1] == ">":
        return Unreadable(file, shape, f"big-endian {code}", "Save it again on this machine.")
    dtype = BFLOAT16 if saved_by and code == "u2" else np.dtype(code)  # as Paddle spells it
    recipe = _row_major_source(data, file, shape[::-1] if fortran else shape, dtype)
    return recipe.transpose(range(len(shape))[::-1]) if fortran else recipe


def _row_major_source(data: Any, file: CheckpointPath, shape: Shape, dtype: DType) -> Recipe:
    size = math.prod(shape) * dtype.itemsize
    if isinstance(data, Payload) and data.size == size:
        return recipe_of(stored_at(file, data.offset, shape, dtype))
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
                text = self.file.read(text.offset, text.size).decode()
            return np.frombuffer(text.encode("latin-1"), self.dtype).reshape(self.shape)

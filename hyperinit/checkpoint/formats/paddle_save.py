"""``paddle.save``: a pickle of NumPy arrays."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from hyperinit.checkpoint.formats.interface import CheckpointFormat
from hyperinit.checkpoint.formats.pickled_arrays import array_in
from hyperinit.checkpoint.formats.pickled_tensors import tensors_in
from hyperinit.checkpoint.formats.pickled_values import values_in
from hyperinit.checkpoint.formats.pickles import PickleReader, builtin_of, starts_a_pickle
from hyperinit.checkpoint.io.damage import damaged
from hyperinit.checkpoint.io.paths import CheckpointPath, stream
from hyperinit.checkpoint.stored.nesting import Keys
from hyperinit.checkpoint.stored.tensors import StoredTensor, concat, recipe_of, sizes
from hyperinit.core.errors import CheckpointError

_NAME_TABLE = "StructuredToParameterName@@"
_SLICE_TABLE = "UnpackBigParamInfor@@"
# Two versions and a count of levels, all 0, and the length and start of a tensor's description.
_BINARY = re.compile(rb"\0{16}[^\0]\0{3}\x08")


class PaddleSave(CheckpointFormat):
    name = "paddle"

    def recognizes(self, path: CheckpointPath) -> bool:
        return starts_a_pickle(path.head) or bool(_BINARY.match(path.head))

    def read(self, path: CheckpointPath) -> dict[Keys, StoredTensor]:
        if _BINARY.match(path.head):
            raise CheckpointError(
                f"{path} is in Paddle's binary format, of use_binary_format=True and "
                "paddle.jit.save, which does not name its tensors. Load it with Paddle, and save "
                "a state dict with paddle.save."
            )
        tree = PickleReader(path, stream(path)).read()
        table = tree if isinstance(tree, dict) else {}
        # Anyone can pickle arrays, so only Paddle's marks prove that they follow its conventions.
        marked = _NAME_TABLE in table or path.name.endswith((".pdparams", ".pdopt"))
        slices = table.pop(_SLICE_TABLE, {})
        tensors = tensors_in(tree, path, partial(_tensor_of, path, marked))
        # Protocols 2 and 3 cannot hold 4 GiB at once, so large arrays come flat and in slices.
        for name, entry in slices.items():
            flat = concat([tensors.pop((part,)) for part in entry["slices"]], 0)
            shape = sizes(path, entry["OriginShape"])
            if flat.shape != (math.prod(shape),) or flat.shape[0] > path.size:
                raise damaged(path, f"the slices of {name!r} do not add up to {shape}")
            tensors[(str(name),)] = StoredTensor(recipe_of(flat).reshape(shape), "paddle")
        return tensors

    def _plain_values(self, path: CheckpointPath) -> dict[Keys, Callable[[], object]]:
        tree = PickleReader(path, stream(path)).read()
        values = values_in(tree, path, partial(_tensor_of, path, False))
        return {k: v for k, v in values.items() if not {_NAME_TABLE, _SLICE_TABLE} & set(k)}


def _tensor_of(file: CheckpointPath, marked: bool, value: object) -> StoredTensor | None:
    array = _unwrapped(value)
    from_paddle = marked or array is not value
    recipe = array_in(array, file, from_paddle=from_paddle)
    return None if recipe is None else StoredTensor(recipe, "paddle" if from_paddle else None)


def _unwrapped(value: Any) -> Any:
    """Outside a state dict, Paddle saves ``tuple((name, array))`` or ``eval("data", ...)``."""
    maker = builtin_of(value)
    if maker == "tuple" and value.args and len(value.args[0]) == 2:
        return value.args[0][1]
    if maker == "eval" and len(value.args) == 2 and value.args[0] == "data":
        return value.args[1]["data"]
    return value

"""The tensors in a pickle of ``torch.save``: strided views of storages that lie beside it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hyperinit.checkpoint.formats.checksums import Record, in_record
from hyperinit.checkpoint.formats.pickled_arrays import array_in
from hyperinit.checkpoint.formats.pickles import (
    PERSISTENT,
    Global,
    Instance,
    Items,
    maker_of,
)
from hyperinit.checkpoint.io.damage import damaged
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.io.ranges import Lazy, Unreadable, extent, files_of, quantised
from hyperinit.checkpoint.stored.nesting import Incidental
from hyperinit.checkpoint.stored.tensors import (
    StoredTensor,
    known_dtype,
    recipe_of,
    sizes,
    stored_at,
)
from hyperinit.core.errors import CheckpointError
from hyperinit.core.recipes.base import Recipe
from hyperinit.core.recipes.kinds import cast

REBUILD = Global("torch._utils", "_rebuild_tensor")

# By storage class: the dtype, and the bytes of an element.
_STORAGES = {
    "Double": ("float64", 8),
    "Float": ("float32", 4),
    "Half": ("float16", 2),
    "BFloat16": ("bfloat16", 2),
    "Long": ("int64", 8),
    "Int": ("int32", 4),
    "Short": ("int16", 2),
    "Char": ("int8", 1),
    "Byte": ("uint8", 1),
    "Untyped": ("uint8", 1),
    "Bool": ("bool", 1),
    "ComplexDouble": ("complex128", 16),
    "ComplexFloat": ("complex64", 8),
    "QInt32": ("qint32", 4),
    **{name: (name.lower(), 1) for name in ("QInt8", "QUInt8", "QUInt4x2", "QUInt2x4")},
}
_VIEWS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_qtensor")
_FROM_NUMPY = ("_rebuild_device_tensor_from_numpy", "_rebuild_xla_tensor")


@dataclass(frozen=True)
class Saved:
    """What one ``torch.save`` wrote: its pickle, and where each storage lies."""

    file: CheckpointPath
    tree: Any
    storages: Mapping[str, Record]

    def tensor_of(self, value: Any) -> StoredTensor | None:
        """The tensor that a value in the pickle stands for, if any."""
        if (recipe := self._tensor(_unwrapped(value))) is not None:
            return StoredTensor(self._in_this_file(recipe), "torch")
        if (recipe := array_in(value, self.file) or self._other_use_of_storage(value)) is not None:
            return Incidental(self._in_this_file(recipe), "torch")
        return None

    def _in_this_file(self, recipe: Recipe) -> Recipe:
        """A compressed member is read as a file of its own, which nothing else need know of."""
        if files_of(recipe) == [self.file]:
            return recipe
        return Lazy(self.file, recipe.shape, recipe.dtype, lambda: recipe)

    def _tensor(self, value: Any) -> Recipe | None:
        maker = maker_of(value, "torch") or ""
        if maker in _VIEWS:
            return self._view_of_storage(value)
        if maker in _FROM_NUMPY and (array := array_in(value.args[0], self.file)):
            dtype = known_dtype(value.args[1].name)
            return quantised(self.file, array.shape, maker) if dtype is None else cast(array, dtype)
        if maker == "_rebuild_wrapper_subclass":
            kind, shape = value.args[0].name, value.args[2]
            advice = "Save plain tensors, dequantised if need be."
        elif maker == "_rebuild_sparse_tensor":
            kind, advice = "a sparse tensor", "Save its to_dense()."
            [shape] = (n.args[0] for n in value.args[1][:4] if maker_of(n, "torch") == "Size")
        elif maker == "_rebuild_meta_tensor_no_storage":
            kind, shape, advice = "a meta tensor", value.args[1], "It was saved without values."
        elif maker.startswith("_rebuild_"):
            kind, shape, advice = f"a result of {maker[:40]}", (), "Save plain tensors."
        else:
            return None
        return Unreadable(self.file, sizes(self.file, shape), kind, advice)

    def _other_use_of_storage(self, value: Any) -> Recipe | None:
        """A storage by itself, or the tensor of a device's package that has its own layout."""
        if _is_storage(value):
            description = value.args[0]
            record, (_, itemsize) = self._record(value), element_of(description[1])
            count = description[5][2] if _is_view(description) else len(record.span) // itemsize
            return self._view_of_storage(Instance(REBUILD, Items([value, 0, [count], [1]])))
        call = value if isinstance(value, Instance) and isinstance(value.maker, Global) else None
        if call is not None and len(call.args) >= 4 and _is_storage(call.args[0]):
            kind = f"a result of {call.maker.name[:40]}"
            shape = sizes(self.file, call.args[2]) if isinstance(call.args[2], Items) else ()
            return Unreadable(self.file, shape, kind, "Move it to the CPU, and save it again.")
        return None

    def _record(self, storage: Any) -> Record:
        if not _is_storage(storage) or storage.args[0][2] not in self.storages:
            raise damaged(self.file, "the storage of a tensor is missing")
        return self.storages[storage.args[0][2]]

    def _view_of_storage(self, call: Instance) -> Recipe:
        storage, offset, shape, strides = call.args[:4]
        file, record, description = self.file, self._record(storage), storage.args[0]
        shape = sizes(file, shape)
        has_dtype = call.maker.name == "_rebuild_tensor_v3"
        name = call.args[6].name if has_dtype else element_of(description[1])[0]
        if (dtype := known_dtype(name)) is None:
            return quantised(file, shape, name)
        flags = next(iter(call.args[6 + has_dtype : 7 + has_dtype]), None)
        if flags and (flags.get("conj") or flags.get("neg")):
            advice = "Save its resolve_conj().resolve_neg()."
            return Unreadable(file, shape, "a conjugated or negated view", advice)
        skipped = description[5][1] if _is_view(description) else 0
        start = sum(sizes(file, [offset, skipped], bounded=False)) * dtype.itemsize
        strides = sizes(file, strides, bounded=False)
        needed = extent(shape, tuple(stride * dtype.itemsize for stride in strides), dtype.itemsize)
        if needed and start + needed > len(record.span):
            raise damaged(file, f"a tensor of shape {shape} reaches outside its storage")
        first = record.span.start + (start if needed else 0)
        place = stored_at(record.file, first, shape, dtype, strides=strides)
        return in_record(recipe_of(place), record)


def element_of(storage_class: Global) -> tuple[str, int]:
    return _STORAGES[storage_class.name.removesuffix("Storage")]


def big_endian(file: CheckpointPath) -> CheckpointError:
    return CheckpointError(f"{file} is big-endian. Load it with PyTorch, and save it again here.")


def _is_storage(value: Any) -> bool:
    is_reference = isinstance(value, Instance) and value.maker == PERSISTENT
    return is_reference and isinstance(value.args[0], Items) and value.args[0][:1] == ["storage"]


def _is_view(description: Items) -> bool:
    """Early files could describe a storage as a part of another."""
    return len(description) > 5 and bool(description[5])


def _unwrapped(value: Any) -> Any:
    """Look through parameters, subclasses and devices."""
    for _ in range(4):
        maker = maker_of(value, "torch") or ""
        if maker.startswith(("_rebuild_parameter", "_rebuild_device_tensor_from_cpu")):
            value = value.args[0]
        elif maker.startswith("_rebuild_from_type"):
            value = Instance(value.args[0], value.args[2])
        elif maker in ("Parameter", "Variable"):  # before PyTorch 0.4.1
            value = (value.state if isinstance(value.state, Items) else value.args)[0]
        elif maker.endswith("Tensor") and isinstance(value.state, Items) and len(value.state) == 4:
            value = Instance(REBUILD, value.state)  # before PyTorch 0.2
        else:
            break
    return value

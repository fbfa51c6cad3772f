"""``torch.save``: a pickle whose tensors are strided views of raw storages.

Both lie in a zip archive or, before PyTorch 1.6, one after the other.
"""

from __future__ import annotations

import io
import pickle
import re
import struct
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from hyperinit.checkpoint.formats.interface import CheckpointFormat
from hyperinit.checkpoint.formats.pickles import (
    PERSISTENT,
    Global,
    Instance,
    PickleReader,
    maker_of,
    starts_a_pickle,
)
from hyperinit.checkpoint.io.damage import damaged
from hyperinit.checkpoint.io.paths import CheckpointPath, cut_off, stream
from hyperinit.checkpoint.io.ranges import REMOTE_THREADS, Unreadable, extent, quantised
from hyperinit.checkpoint.stored.nesting import Keys, flatten
from hyperinit.checkpoint.stored.tensors import StoredTensor, known_dtype, sizes, stored_at
from hyperinit.core.errors import CheckpointError

_OLD_MAGIC = pickle.LONG1 + b"\x0a" + 0x1950A86A20F9469CFC6C.to_bytes(10, "little")
_FIRST_ENTRY = re.compile(rb"PK\x03\x04.{26}[^/]*/(data|version|byteorder|\.format|\.data)", re.S)
_LOCAL_HEADER = struct.Struct("<4s22xHH")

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
_PLAIN = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_qtensor")


class TorchSave(CheckpointFormat):
    name = "torch"

    def recognizes(self, path: CheckpointPath) -> bool:
        head = path.head
        return bool(_FIRST_ENTRY.match(head)) or (starts_a_pickle(head) and _OLD_MAGIC in head[:24])

    def read(self, path: CheckpointPath) -> dict[Keys, StoredTensor]:
        zipped = path.head.startswith(b"PK")
        tree, storages = read_archive(path, range(path.size)) if zipped else _read_old(path)
        tensors = flatten(tree, path, lambda value: tensor_of(value, path, storages))
        if not tensors and isinstance(tree, Instance) and tree.state and "_modules" in tree.state:
            raise CheckpointError(
                f"{path} holds a whole pickled model, which only its own code can rebuild. If you "
                "trust the file, load it with PyTorch and save the model's state_dict()."
            )
        return tensors


def read_archive(file: CheckpointPath, span: range) -> tuple[Any, dict[str, range]]:
    """The pickle of the zip archive in a range of a file, and where each storage lies."""
    try:
        with zipfile.ZipFile(stream(file, span.start, len(span))) as archive:
            listed = [entry for entry in archive.infolist() if not entry.is_dir()]
    except zipfile.BadZipFile as error:
        raise _broken_archive(file, span, error) from None
    entries = {entry.filename.partition("/")[2]: entry for entry in listed}
    if len(entries) < len(listed) or "data.pkl" not in entries:
        raise damaged(file, "its archive repeats a name, or has no data.pkl")
    if "constants.pkl" in entries:
        raise CheckpointError(
            f"{file} is a TorchScript program. If you trust it, load it with torch.jit.load and "
            "save its state_dict()."
        )
    needed = {n: e for n, e in entries.items() if n.startswith("data") or n == "byteorder"}
    places = dict(zip(needed, _places(file, span, list(needed.values())), strict=True))

    def checked(name: str) -> bytes:
        data = file.read(places[name].start, len(places[name]))
        if entries[name].CRC not in (0, zlib.crc32(data)):  # PyTorch can be told to write 0.
            raise damaged(file, f"the checksum of its {name} is wrong")
        return data

    if "byteorder" in places and checked("byteorder") != b"little":
        raise _big_endian(file)
    tree = PickleReader(file, io.BytesIO(checked("data.pkl"))).read()
    return tree, {name[5:]: place for name, place in places.items() if name.startswith("data/")}


def _broken_archive(file: CheckpointPath, span: range, error: Exception) -> CheckpointError:
    if span.stop < file.size or "not a zip" not in str(error):
        return damaged(file, f"its zip archive is broken ({error})")
    # The last records have fixed lengths, so what is left of them tells the whole size.
    start = max(span.start, span.stop - 98)
    tail = file.read(start, span.stop - start)
    for signature, length in ((b"PK\5\6", 22), (b"PK\6\7", 42), (b"PK\6\6", 98)):
        if (found := tail.rfind(signature)) >= 0 and start + found + length > file.size:
            return cut_off(file, start + found + length)
    return damaged(file, f"it is cut off after {file.size} bytes, before its zip archive's end")


def _places(file: CheckpointPath, span: range, entries: Sequence[zipfile.ZipInfo]) -> list[range]:
    """An entry's bytes follow a header of its own, whose length the directory does not give."""
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
        raise CheckpointError(
            f"{file} was compressed after torch.save wrote it, so it cannot be read by range. Zip "
            "it again without compression, or load it with PyTorch and save it again."
        )
    starts = [span.start + entry.header_offset for entry in entries]
    places = []
    for entry, start, header in zip(entries, starts, _read_each(file, starts, 30), strict=True):
        signature, name_length, padding = _LOCAL_HEADER.unpack(header)
        first = start + len(header) + name_length + padding
        if signature != b"PK\3\4" or start < span.start or first + entry.file_size > span.stop:
            raise damaged(file, f"{entry.filename[:200]!r} is not where its archive says")
        places.append(range(first, first + entry.file_size))
    return places


def _read_each(file: CheckpointPath, offsets: Sequence[int], size: int) -> list[bytes]:
    if file._local:
        return [file.read(offset, size) for offset in offsets]
    with ThreadPoolExecutor(REMOTE_THREADS) as pool:
        return list(pool.map(lambda offset: file.read(offset, size), offsets))


def _read_old(file: CheckpointPath) -> tuple[Any, dict[str, range]]:
    """Five pickles, and then each storage after its number of elements."""
    recipe = stream(file)
    reader = PickleReader(file, recipe)
    _magic, _version, system, tree, keys = (reader.read() for _ in range(5))
    if not system["little_endian"]:
        raise _big_endian(file)
    described = {each[2]: each for each in reader.persistent_ids if each[0] == "storage"}
    places, counts, position = {}, {}, recipe.tell()
    for key in keys:
        [counts[position]] = sizes(file, [described[key][4]])
        size = counts[position] * _element_of(described[key][1])[1]
        places[key] = range(position + 8, position + 8 + size)
        position += 8 + size
    file._require(0, position)
    found = [int.from_bytes(each, "little") for each in _read_each(file, list(counts), 8)]
    if found != list(counts.values()):
        raise damaged(file, "its storages do not have the lengths that its pickle gives")
    return tree, places


def _big_endian(file: CheckpointPath) -> CheckpointError:
    return CheckpointError(f"{file} is big-endian. Load it with PyTorch, and save it again here.")


def _element_of(storage_class: Global) -> tuple[str, int]:
    return _STORAGES[storage_class.name.removesuffix("Storage")]


def tensor_of(
    value: Any, file: CheckpointPath, storages: Mapping[str, range]
) -> StoredTensor | None:
    """The tensor that a value in the pickle stands for, if any."""
    value = _unwrapped(value)
    maker = maker_of(value, "torch")
    if maker in _PLAIN:
        return _view_of_storage(value, file, storages)
    if maker == "_rebuild_wrapper_subclass":
        kind, shape = value.args[0].name, value.args[2]
        advice = "Save plain tensors: dequantised, or from DTensor.full_tensor()."
    elif maker == "_rebuild_sparse_tensor":
        kind, advice = "a sparse tensor", "Save its to_dense()."
        [shape] = (each.args[0] for each in value.args[1][:4] if maker_of(each, "torch") == "Size")
    elif maker == "_rebuild_meta_tensor_no_storage":
        kind, shape, advice = "a meta tensor", value.args[1], "It was saved without values."
    else:
        return None
    return StoredTensor(Unreadable(file, sizes(file, shape), kind, advice), "torch")


def _unwrapped(value: Any) -> Any:
    """Look through parameters, subclasses and devices."""
    for _ in range(4):
        maker = maker_of(value, "torch") or ""
        if maker.startswith(("_rebuild_parameter", "_rebuild_device_tensor_from_cpu")):
            value = value.args[0]
        elif maker.startswith("_rebuild_from_type"):
            value = Instance(value.args[0], value.args[2])
        else:
            break
    return value


def _view_of_storage(
    call: Instance, file: CheckpointPath, storages: Mapping[str, range]
) -> StoredTensor:
    storage, offset, shape, strides = call.args[:4]
    if storage.maker != PERSISTENT or storage.args[0][2] not in storages:
        raise damaged(file, "the storage of a tensor is missing")
    description = storage.args[0]
    place, shape = storages[description[2]], sizes(file, shape)
    has_dtype = call.maker.name == "_rebuild_tensor_v3"
    name = call.args[6].name if has_dtype else _element_of(description[1])[0]
    if (dtype := known_dtype(name)) is None:
        return StoredTensor(quantised(file, shape, name), "torch")
    flags = next(iter(call.args[6 + has_dtype : 7 + has_dtype]), None)
    if flags and (flags.get("conj") or flags.get("neg")):
        advice = "Save its resolve_conj().resolve_neg()."
        return StoredTensor(
            Unreadable(file, shape, "a conjugated or negated view", advice), "torch"
        )
    # The earliest files could describe a storage as a view of another.
    skipped = description[5][1] if len(description) > 5 and description[5] else 0
    start = sum(sizes(file, [offset, skipped], bounded=False)) * dtype.itemsize
    strides = sizes(file, strides, bounded=False)
    needed = extent(shape, tuple(stride * dtype.itemsize for stride in strides), dtype.itemsize)
    if needed and start + needed > len(place):
        raise damaged(file, f"a tensor of shape {shape} reaches outside its storage")
    first = place.start + (start if needed else 0)
    return stored_at(file, first, shape, dtype, strides=strides, saved_by="torch")

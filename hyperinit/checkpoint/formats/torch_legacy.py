"""The containers of ``torch.save`` before PyTorch 1.6: a run of pickles and, earlier, a tar."""

from __future__ import annotations

import pickle
import struct
import tarfile
from collections.abc import Iterator
from typing import Any, BinaryIO

from hyperinit.checkpoint.formats.checksums import Record
from hyperinit.checkpoint.formats.pickles import Instance, Items, PickleReader, persistent
from hyperinit.checkpoint.formats.torch_tensors import REBUILD, Saved, big_endian, element_of
from hyperinit.checkpoint.formats.torch_zip import read_each
from hyperinit.checkpoint.io.damage import damaged
from hyperinit.checkpoint.io.paths import CheckpointPath, stream
from hyperinit.checkpoint.stored.tensors import MAX_DIMENSIONS, sizes

_MAGIC = 0x1950A86A20F9469CFC6C
_MAGIC_AS_BYTES = pickle.LONG1 + b"\x0a" + _MAGIC.to_bytes(10, "little")
_MAGIC_AS_DIGITS = pickle.LONG + b"%d" % _MAGIC  # in protocol 1

_MEMBERS = {"sys_info", "pickle", "tensors", "storages"}


def is_run_of_pickles(head: bytes) -> bool:
    binary = head.startswith(pickle.PROTO) and _MAGIC_AS_BYTES in head[:24]
    return binary or head.startswith(_MAGIC_AS_DIGITS)


def read_run_of_pickles(file: CheckpointPath) -> Saved:
    """Five pickles, and then each storage after its number of elements."""
    data = stream(file)
    reader = PickleReader(file, data)
    _magic, _version, system, tree, keys = (reader.read() for _ in range(5))
    if not system["little_endian"]:
        raise big_endian(file)
    described = {each[2]: each for each in reader.persistent_ids if each[0] == "storage"}
    storages, counts, position = {}, {}, data.tell()
    for key in keys:
        [counts[position]] = sizes(file, [described[key][4]])
        size = counts[position] * element_of(described[key][1])[1]
        storages[key] = Record(file, range(position + 8, position + 8 + size))
        position += 8 + size
    file._require(0, position)
    found = [int.from_bytes(each, "little") for each in read_each(file, list(counts), 8)]
    if found != list(counts.values()):
        raise damaged(file, "its storages do not have the lengths that its pickle gives")
    return Saved(file, tree, storages)


def is_tar(head: bytes) -> bool:
    """The first member's name comes first, or after an extended header of two blocks."""
    names = (head[start : start + 100].rstrip(b"\0").decode("latin-1") for start in (0, 1024))
    return head[257:262] == b"ustar" and not _MEMBERS.isdisjoint(names)


def read_tar(file: CheckpointPath) -> Saved:
    """Storages and tensors have a member each, and the pickle refers to them by number."""
    members = {}
    with tarfile.TarFile(fileobj=stream(file), tarinfo=_Bounded) as archive:
        for member in archive:
            members[member.name] = _Member(file, member)
            if members.keys() >= _MEMBERS:
                break
    if not members["sys_info"].pickles.read()["little_endian"]:
        raise big_endian(file)
    storages, known = _storages(members["storages"])
    known.update(_tensors(members["tensors"], known))
    main = members["pickle"]

    def referred_to(identifier: Any) -> Any:
        return identifier[0] if isinstance(identifier, Items) else known[int(identifier)]

    return Saved(file, PickleReader(file, main.data, main.start, referred_to).read(), storages)


class _Bounded(tarfile.TarInfo):
    """tarfile reads an extended header whole, at whatever size the archive claims."""

    @classmethod
    def frombuf(cls, buf: bytes | bytearray, encoding: str, errors: str) -> Any:
        member = super().frombuf(buf, encoding, errors)
        if member.size < 0 or (member.type != tarfile.REGTYPE and member.size > 4096):
            raise ValueError("a header of its tar archive has an impossible size")
        return member


class _Member:
    """A file in the tar, in which pickles and raw numbers take turns."""

    def __init__(self, file: CheckpointPath, member: tarfile.TarInfo) -> None:
        self.file, self.start, self.size = file, member.offset_data, member.size
        self.data: BinaryIO = stream(file, self.start, self.size)
        self.pickles = PickleReader(file, self.data, self.start)

    def numbers(self, count: int) -> tuple[int, ...]:
        return struct.unpack(f"<{count}q", self.data.read(8 * count))


def _storages(member: _Member) -> tuple[dict[str, Record], dict[int, Instance]]:
    """Where each lies, and each as the later containers refer to it."""
    records: dict[str, Record] = {}
    kinds = {}
    for _ in range(member.pickles.read()):
        key, _location, kinds[key] = member.pickles.read()
        [count] = sizes(member.file, member.numbers(1))
        start = member.data.tell()
        stop = member.data.seek(start + count * element_of(kinds[key])[1])
        if stop > member.size:
            raise damaged(member.file, "a storage reaches outside its archive's member")
        records[str(key)] = Record(member.file, range(member.start + start, member.start + stop))
    for key, root, *part in member.pickles.read():
        first, count = (n * element_of(kinds[root])[1] for n in sizes(member.file, part))
        kinds[key] = kinds[root]
        records[str(key)] = Record(member.file, records[str(root)].span[first : first + count])
    known = {key: persistent(Items(["storage", kind, str(key)])) for key, kind in kinds.items()}
    return records, known


def _tensors(member: _Member, storages: dict[int, Instance]) -> Iterator[tuple[int, Instance]]:
    for _ in range(member.pickles.read()):
        key, storage, _kind = member.pickles.read()
        dimensions = member.numbers(1)[0] & 0xFFFFFFFF  # The upper half was never written.
        if dimensions > MAX_DIMENSIONS:
            raise damaged(member.file, f"a tensor has {dimensions} dimensions")
        shape, strides = member.numbers(dimensions), member.numbers(dimensions)
        [offset] = member.numbers(1)
        # There were no scalars yet: a tensor without dimensions was empty.
        arguments = [storages[storage], offset, shape or (0,), strides or (1,)]
        yield key, Instance(REBUILD, Items(arguments))

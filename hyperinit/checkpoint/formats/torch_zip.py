"""The zip archive of ``torch.save``: a pickle, and a member for each storage."""

from __future__ import annotations

import io
import re
import struct
import zipfile
from collections.abc import Sequence
from typing import Any

from hyperinit.checkpoint.formats.checksums import Record
from hyperinit.checkpoint.formats.deflated import Deflated
from hyperinit.checkpoint.formats.pickles import PickleReader
from hyperinit.checkpoint.formats.torch_tensors import Saved, big_endian
from hyperinit.checkpoint.io.damage import damaged
from hyperinit.checkpoint.io.paths import CheckpointPath, cut_off, holding_ends, stream
from hyperinit.core.errors import CheckpointError
from hyperinit.core.filling.threads import reads_in_flight
from hyperinit.core.filling.workers import Workers

_FIRST_ENTRY = re.compile(rb"PK\x03\x04.{26}[^/]*/(data|version|byteorder|\.format|\.data)", re.S)
_LOCAL_HEADER = struct.Struct("<4s22xHH")

_FEW_MEMBERS = 3  # as for one tensor, whose headers all lie at the archive's start
_MAX_CHECKED_PICKLE_BYTES = 64 << 20  # A longer one holds arrays, which are read when needed.
_MAX_PICKLE_RATIO = 32  # of a compressed pickle over 1 MiB, since its cost follows its real size


def is_archive(file: CheckpointPath) -> bool:
    """Other tools that zip the same files put them in any order."""
    if not file.head.startswith(b"PK\3\4") or _FIRST_ENTRY.match(file.head):
        return file.head.startswith(b"PK\3\4")
    try:
        return len(_pickles_among(_listed(file, range(file.size)))) == 1
    except CheckpointError:
        return False


def read_archive(file: CheckpointPath, span: range) -> Saved:
    """The archive in a range of a file."""
    with holding_ends(file, span):
        return _read_archive(file, span)


def _read_archive(file: CheckpointPath, span: range) -> Saved:
    listed = _listed(file, span)
    if len(pickles := _pickles_among(listed)) != 1:
        raise damaged(file, f"its archive has {len(pickles)} files named data.pkl, and not one")
    folder = pickles[0].removesuffix("data.pkl")
    inside = [entry for entry in listed if entry.filename.startswith(folder)]
    entries = {entry.filename.removeprefix(folder): entry for entry in inside}
    if len(entries) < len(inside):
        raise damaged(file, "its archive repeats a name")
    if "constants.pkl" in entries:
        raise CheckpointError(
            f"{file} is a TorchScript program. If you trust it, load it with torch.jit.load and "
            "save its state_dict()."
        )
    needed = {n: e for n, e in entries.items() if n.startswith("data") or n == "byteorder"}
    starts = [span.start + entry.header_offset for entry in needed.values()]
    headers = read_each(file, starts, _LOCAL_HEADER.size)
    records = {
        name: _record(file, span, name, entry, header)
        for (name, entry), header in zip(needed.items(), headers, strict=True)
    }
    if (order := records.get("byteorder")) and (len(order.span) != 6 or order.read() != b"little"):
        raise big_endian(file)
    pickle = entries["data.pkl"]
    if pickle.file_size > max(_MAX_PICKLE_RATIO * pickle.compress_size, 1 << 20):
        raise CheckpointError(
            f"{file} has a pickle that is compressed over {_MAX_PICKLE_RATIO} times, which is "
            "beyond the limit. Zip it again without compression."
        )
    storages = {name[5:]: record for name, record in records.items() if name.startswith("data/")}
    return Saved(file, _read_pickle(records["data.pkl"]), storages)


def _listed(file: CheckpointPath, span: range) -> list[zipfile.ZipInfo]:
    try:
        with zipfile.ZipFile(stream(file, span.start, len(span))) as archive:
            return [entry for entry in archive.infolist() if not entry.is_dir()]
    except zipfile.BadZipFile as error:
        raise _broken_archive(file, span, error) from None


def _pickles_among(entries: Sequence[zipfile.ZipInfo]) -> list[str]:
    return [each.filename for each in entries if each.filename.rpartition("/")[2] == "data.pkl"]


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


def _record(
    file: CheckpointPath, archive: range, name: str, entry: zipfile.ZipInfo, header: bytes
) -> Record:
    """An entry's bytes follow a header of its own, whose length the directory does not give."""
    signature, name_length, padding = _LOCAL_HEADER.unpack(header)
    first = archive.start + entry.header_offset + len(header) + name_length + padding
    packed, name = range(first, first + entry.compress_size), name[:200]
    if signature != b"PK\3\4" or entry.header_offset < 0 or packed.stop > archive.stop:
        raise damaged(file, f"{name!r} is not where its archive says")
    if entry.flag_bits & 1 or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise CheckpointError(
            f"{file} was encrypted, or compressed by another method than deflate, after "
            "torch.save wrote it. Unzip it, and zip it again without that."
        )
    if entry.compress_type == zipfile.ZIP_STORED:
        return Record(file, packed, name, entry.CRC)
    member = Deflated(file, name, packed, entry.file_size, entry.CRC)
    return Record(member, range(member.size), name, entry.CRC)


def _read_pickle(record: Record) -> Any:
    file, span = record.file, record.span
    is_small = len(span) <= _MAX_CHECKED_PICKLE_BYTES
    data = io.BytesIO(record.read()) if is_small else stream(file, span.start, len(span))
    return PickleReader(file, data, span.start).read()


def read_each(file: CheckpointPath, offsets: Sequence[int], size: int) -> list[bytes]:
    if file._local or len(offsets) <= _FEW_MEMBERS:
        return [file.read(offset, size) for offset in offsets]
    with Workers(reads_in_flight()) as pool:
        return list(pool.map(lambda offset: file.read(offset, size), offsets))

"""Says what a file or folder is, when it is not the checkpoint that was expected."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hyperinit.checkpoint.io.damage import LFS_POINTER, WEB_PAGE, damaged
from hyperinit.checkpoint.io.paths import CheckpointPath, DamageError
from hyperinit.core.errors import CheckpointError, CheckpointNotFoundError, listing

_CONVERT = "which hyperinit does not read. Convert it to safetensors with {}"
_UNPACK = "Unpack it, and give the path of the checkpoint inside"
# By how a file starts. The first that matches counts.
_KINDS = {
    rb"PK\x03\x04.{26}[ -~]*?\.npy": "a NumPy .npz archive. Pass dict(numpy.load(path)) to load",
    rb"\x93NUMPY": "one NumPy array. Pass {name: numpy.load(path)} to load",
    rb"GGUF": "a GGUF file, " + _CONVERT.format("transformers' from_pretrained(gguf_file=...)"),
    rb"\x89HDF": "an HDF5 file, " + _CONVERT.format("the framework that wrote it"),
    rb"PK\x03\x04": f"a zip archive, and not one that torch.save wrote. {_UNPACK}",
    rb".{257}ustar": f"a tar archive. {_UNPACK}",
    rb"\x1f\x8b": f"compressed with gzip. {_UNPACK}",
    rb"BZh[1-9]1AY": f"compressed with bzip2. {_UNPACK}",
    rb"\xfd7zXZ": f"compressed with xz. {_UNPACK}",
    rb"\x28\xb5\x2f\xfd": f"compressed with zstd. {_UNPACK}",
    rb"\x00\x05\x16\x07": "macOS's record of another file's attributes. Leave out the ._",
}
_TRACKERS = {"latest", "latest_checkpointed_iteration.txt"}  # DeepSpeed's and Megatron's
_FOREIGN_SUFFIXES = (".npz", ".npy", ".gguf", ".h5", ".zip", ".tar", ".gz", ".tgz", ".xz", ".zst")


@contextmanager
def diagnosing() -> Iterator[None]:
    """If a format finds a file damaged, say what a failed download has left in its place."""
    try:
        yield
    except DamageError as error:
        if isinstance(error.file, CheckpointPath) and (cause := _stand_in(error.file)):
            raise CheckpointError(f"{error.file} is {cause}.") from None
        raise


def _stand_in(file: CheckpointPath) -> str | None:
    start = file.head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if file.is_file() and not file.head:
        return "empty. Copy, download or save it again"
    if start.startswith(LFS_POINTER):
        return "a Git LFS pointer, not the file that it stands for. Fetch that with `git lfs pull`"
    if start.startswith(WEB_PAGE):
        return (
            "an HTML or XML page, not a checkpoint: a download probably ended at an error or "
            "login page. Check the address and your access, and download it again"
        )
    return None


def _kind(file: CheckpointPath) -> str | None:
    return next((k for start, k in _KINDS.items() if re.match(start, file.head, re.DOTALL)), None)


def unrecognised(file: CheckpointPath, formats: Sequence[str]) -> CheckpointError:
    """For a file that none of these formats takes for its own."""
    if cause := _stand_in(file) or (len(formats) > 1 and _kind(file)):
        return CheckpointError(f"{file} is {cause}.")
    if file.name.endswith(".json"):
        return damaged(file, f"an index is a JSON object, and this starts with {file.head[:24]!r}")
    if not any(file.head):
        return damaged(file, "it starts with nothing but zeros, as an unfinished copy does")
    return CheckpointError(
        f"{file} is in none of the formats {formats}. It has {file.size} bytes, and starts with "
        f"{file.head[:24]!r}."
    )


def refuse_unzipped(folder: CheckpointPath) -> None:
    """Its data.pkl would pass for a checkpoint without tensors."""
    if {"data.pkl", "version"} <= set(folder.names()):
        raise CheckpointError(
            f"{folder} is a file of torch.save that was unzipped. Give the path of the original "
            "file, which needs no unpacking, or zip this folder again."
        )


def no_checkpoint(folder: CheckpointPath, wanted: str | None) -> CheckpointError:
    folder._require_access()
    names = folder.names()
    message = f"There is no {f'{wanted} ' if wanted else ''}checkpoint in {folder}. "
    message += f"It holds {listing(names)}." if names else "No files were found there."
    if any(name.endswith(".distcp") for name in names):
        message += " The .metadata file is missing, so saving may not have finished."
    for tracker in _TRACKERS.intersection(names):
        step = folder._child(tracker).head[:80].decode("utf-8-sig", "replace").strip()
        message += (
            f" Its file {tracker!r} names {step!r} as the last step, and no checkpoint of that "
            "step was found. Give the path of a step's folder."
        )
    foreign = next((name for name in names if name.lower().endswith(_FOREIGN_SUFFIXES)), None)
    if foreign and (kind := _kind(folder._child(foreign))):
        message += f" {foreign!r} is {kind}."
    return CheckpointNotFoundError(message)

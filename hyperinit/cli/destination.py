"""Where `convert` writes. The result is made in a hidden folder, and appears only when complete."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from hyperinit.api.summary.text import size_text
from hyperinit.checkpoint.formats.writing import STEM, is_weights_file
from hyperinit.core.errors import UsageError, listing

_PATIENCE_SECONDS = 60


class Destination:
    """A folder, or one file if its name ends in ``.safetensors``.

    Args:
        given: The path as the user typed it.
        stem: How the names of the weights start, in a folder.
        sources: The source's files and folder. Nothing replaces them, not even ``force``.
        force: Replace an earlier result.
    """

    def __init__(self, given: str, stem: str, sources: Collection[str], force: bool) -> None:
        if not given or "://" in given:
            raise UsageError(f"The destination must be a local path, not {given!r}.")
        path = Path(os.path.expanduser(given))
        self.is_file = path.suffix.lower() == ".safetensors" and not os.path.isdir(path)
        # A link to a folder leads there. A link to a file is itself replaced, not what it names.
        self.folder = Path(os.path.realpath(path.parent if self.is_file else path))
        self.path = self.folder / path.name if self.is_file else self.folder
        self._given, self._stem, self._sources, self._force = given, stem, sources, force
        self._prefix = f".{self.path.name[:50]}.partial-"

    @contextmanager
    def staging(self, names: Collection[str], size: int) -> Iterator[Path]:
        """Yield a folder in which to write the named files, and then move them into place."""
        self._replaced(names)
        home = next(each for each in (self.folder, *self.folder.parents) if os.path.lexists(each))
        self._sweep(home)
        self._sweep(home.parent)
        total, _, free = shutil.disk_usage(home)
        if total and size > free:
            raise UsageError(
                f"The result needs {size_text(size)}, and {str(home)!r} has {size_text(free)} "
                "free. Make room, or choose another destination."
            )
        with ExitStack() as stack:
            work = Path(tempfile.mkdtemp(prefix=self._prefix, dir=home))
            stack.callback(shutil.rmtree, work, ignore_errors=True)
            with suppress(OSError, NotImplementedError):  # Some file systems have no locks.
                stack.enter_context(_alive(work))
            (work / "new").mkdir()
            yield work / "new"
            for name in names:  # A network file system may report a full disk only now.
                with open(work / "new" / name, "rb+") as file:
                    os.fsync(file.fileno())
            self._publish(work, names)

    def _replaced(self, names: Collection[str]) -> list[Path]:
        """The files that must make way. Raises unless all of them may."""
        if not os.path.lexists(self.folder):
            return []
        if not self.folder.is_dir():
            raise UsageError(f"{str(self.folder)!r} is not a folder. Choose another destination.")
        present = [each for each in self.folder.iterdir() if not each.name.startswith(self._prefix)]
        if self.is_file:
            present = old = [self.path] if os.path.lexists(self.path) else []
        else:  # Shards of an earlier result would be mistaken for part of this one.
            stems = (STEM, self._stem)
            old = [p for p in present if p.name in names or is_weights_file(p.name, stems)]
        spared = {_identity(source) for source in self._sources} - {None}
        if any(_identity(each) in spared for each in (self.path, *old)):
            raise UsageError(
                f"Writing to {self._given!r} would disturb the source. Choose another destination."
            )
        if folders := [each.name for each in old if each.is_dir()]:
            raise UsageError(f"{listing(folders)} in {self._given!r} is a folder. Move it away.")
        if present and not self._force:
            problem = "exists" if self.is_file else "is not empty"
            effect = f"replace {listing(sorted(p.name for p in old), 3)}" if old else "add to it"
            raise UsageError(
                f"{self._given!r} {problem}. Choose another place, or pass --force to {effect}."
            )
        return old

    def _publish(self, work: Path, names: Collection[str]) -> None:
        if not self.is_file and not self.folder.exists():
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            with suppress(OSError):  # Another run was first.
                os.rename(work / "new", self.folder)
                return
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._turn():
            old = self._replaced(names)  # Something may have appeared in the meantime.
            if self.is_file:
                os.replace(work / "new" / self.path.name, self.path)
                return
            # No moment shows old and new files together, or an index without all that it names.
            (work / "old").mkdir()
            moves = [(each, work / "old" / each.name) for each in sorted(old, key=_lateness)[::-1]]
            new = sorted((work / "new" / name for name in names), key=_lateness)
            _move_all([*moves, *((each, self.folder / each.name) for each in new)])

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Runs move their files one at a time. A soft lock works across hosts, and vanishes."""
        from filelock import SoftFileLock, Timeout

        lock = self.folder / f"{self._prefix}lock"
        try:
            with SoftFileLock(lock, timeout=_PATIENCE_SECONDS):
                yield
        except Timeout:
            raise UsageError(
                f"Another conversion is replacing {self._given!r}, or was killed while it did. "
                f"If none is running, remove {str(lock)!r}."
            ) from None

    def _sweep(self, folder: Path) -> None:
        """Remove what a killed conversion to this destination left. A live one holds its lock."""
        with suppress(OSError):
            for work in list(folder.iterdir()):
                if re.fullmatch(re.escape(self._prefix) + r"\w{8}", work.name):
                    with suppress(OSError, NotImplementedError):
                        if not _may_be_starting(work):
                            with _alive(work):
                                shutil.rmtree(work)


def _alive(work: Path) -> AbstractContextManager[object]:
    """A lock that ends with its process, however that ends. Raises an OSError if it is taken."""
    from filelock import FileLock

    return FileLock(work / "lock", timeout=0)


def _may_be_starting(work: Path) -> bool:
    """A run makes its folder a moment before it takes the lock, and writes nothing until then."""
    recent = time.time() - work.stat().st_mtime < _PATIENCE_SECONDS
    return recent and set(os.listdir(work)) <= {"lock"}


def _lateness(path: Path) -> tuple[bool, bool]:
    return path.name.endswith(".index.json"), path.suffix == ".safetensors"


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """Rename all files, or none."""
    begun = []
    try:
        for origin, target in moves:
            begun.append((origin, target))
            os.rename(origin, target)
    except BaseException:
        for origin, target in reversed(begun):
            if not os.path.lexists(origin):
                os.rename(target, origin)
        raise


def _identity(path: str | Path) -> tuple[int, int] | None:
    """The same for every link to a file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino

"""``hf://org/name``: a repository's files, through the Hugging Face cache or by range requests."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from hyperinit.checkpoint.io.paths import CheckpointPath, LocalPath
from hyperinit.checkpoint.io.remote import TIMEOUT_SECONDS, Answer, WebPath
from hyperinit.core.errors import CheckpointError, CheckpointNotFoundError, UsageError

_URL = re.compile(
    r"hf://(?P<id>[\w.-]+(/[\w.-]+)?)(@(?P<revision>refs/pr/\d+|[^/]+))?(?P<path>/.*)?"
)


@dataclass(frozen=True)
class _Snapshot:
    """One commit, so that all files belong together even if the branch moves."""

    url: str
    id: str
    revision: str | None  # what to ask the hub for
    commit: str
    files: frozenset[str]
    downloads: bool  # whether a file that the cache lacks is put there when it is read


def hub_path(url: str, download: bool) -> CheckpointPath:
    if (match := _URL.fullmatch(url)) is None:
        raise UsageError(f"{url!r} is not of the form hf://org/name[@revision][/path].")
    inside = (match["path"] or "").strip("/")
    root = url[: match.start("path")] if match["path"] else url
    revision = match["revision"] and unquote(match["revision"])
    with _explained(root):
        import huggingface_hub as hub
        from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

        try:
            info = hub.HfApi().model_info(match["id"], revision=revision, timeout=30)
        except Exception as error:
            if isinstance(error, HfHubHTTPError) and 400 <= error.response.status_code < 429:
                raise
            try:  # Offline, or the hub is down.
                commit, files = _cached(match["id"], revision)
            except LocalEntryNotFoundError:
                raise error from None
            revision = commit
        else:
            commit, files = info.sha, [file.rfilename for file in info.siblings]
    path = HubPath(_Snapshot(root, match["id"], revision, commit, frozenset(files), download), "")
    return path / inside if inside else path


def _cached(repository: str, revision: str | None) -> tuple[str, list[str]]:
    import huggingface_hub as hub

    # No pattern matches, so that a snapshot counts however few of its files were downloaded.
    folder = Path(
        hub.snapshot_download(
            repository, revision=revision, local_files_only=True, allow_patterns=[""]
        )
    )
    files = (file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())
    return folder.name, list(files)


@contextmanager
def _explained(url: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise CheckpointError(f"{url} needs `pip install huggingface_hub`: {error}.") from error
    except Exception as error:  # huggingface_hub passes on those of its HTTP client.
        status = getattr(getattr(error, "response", None), "status_code", None)
        kind = CheckpointNotFoundError if status == 404 else CheckpointError
        raise kind(f"{url} cannot be fetched: {type(error).__name__}: {error}") from error


class HubPath(CheckpointPath):
    def __init__(self, snapshot: _Snapshot, path: str) -> None:
        self._snapshot, self._path = snapshot, path

    def __str__(self) -> str:
        return f"{self._snapshot.url}/{self._path}".rstrip("/")

    def is_file(self) -> bool:
        return self._path in self._snapshot.files

    def is_folder(self) -> bool:
        return not self._path or bool(self.names())

    def names(self) -> list[str]:
        start = self._path and self._path + "/"
        inside = (file[len(start) :] for file in self._snapshot.files if file.startswith(start))
        return sorted({file.partition("/")[0] for file in inside})

    @property
    def parent(self) -> HubPath:
        return HubPath(self._snapshot, posixpath.dirname(self._path))

    @property
    def size(self) -> int:
        return self._file.size

    @property
    def _local(self) -> LocalPath | None:
        return self._file._local

    @cached_property
    def _file(self) -> CheckpointPath:
        from huggingface_hub import hf_hub_download, hf_hub_url, try_to_load_from_cache

        if not self.is_file():
            raise CheckpointNotFoundError(f"{self} does not exist.")
        snapshot = self._snapshot
        with _explained(str(self)):
            if not snapshot.downloads:
                cached = try_to_load_from_cache(snapshot.id, self._path, revision=snapshot.commit)
                url = hf_hub_url(snapshot.id, self._path, revision=snapshot.commit)
                return LocalPath(cached) if isinstance(cached, str) else _Uncached(None, url)
            # Asking by the branch's name lets the cache answer for that name when offline.
            file = hf_hub_download(snapshot.id, self._path, revision=snapshot.revision)
            if snapshot.commit not in Path(file).parts:
                file = hf_hub_download(snapshot.id, self._path, revision=snapshot.commit)
        return LocalPath(file)

    def _child(self, relative: str) -> HubPath:
        return HubPath(self._snapshot, posixpath.join(self._path, relative))

    def _read_into(self, offset: int, buffer: memoryview) -> None:
        self._file._read_into(offset, buffer)


class _Uncached(WebPath):
    """Asks through huggingface_hub's client, for the user's token and proxy settings."""

    def _request(self, headers: dict[str, str], limit: int) -> Answer:
        from huggingface_hub.utils import build_hf_headers, get_session

        headers = {**build_hf_headers(), **headers}
        with get_session().stream(
            "GET", self._path, headers=headers, follow_redirects=True, timeout=TIMEOUT_SECONDS
        ) as response:
            # Asking for a byte more reads to the end, so that the connection is used again.
            body = next(response.iter_bytes(limit + 1), b"")[:limit]
            return Answer(response.status_code, response.url.path, response.headers, body)

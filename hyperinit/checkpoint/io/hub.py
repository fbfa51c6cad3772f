"""``hf://org/name``: one commit's files, from the Hugging Face cache or by range requests.

Requests, retries, tokens and the cache are huggingface_hub's.
"""

from __future__ import annotations

import json
import os
import posixpath
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from hyperinit.checkpoint.io.paths import HEAD_BYTES, CheckpointPath, LocalPath
from hyperinit.checkpoint.io.remote import TIMEOUT_SECONDS, read_by_requests
from hyperinit.core.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    HyperinitError,
    HyperinitWarning,
    UsageError,
    warn,
)
from hyperinit.core.filling.workers import abandonable

# Whoever needs this much of a file downloads it. Two ranks do, and three or more do not.
DOWNLOAD_SHARE = 0.4
BACKOFF = {"max_retries": 4, "base_wait_time": 0.5}

_COMMIT = re.compile(r"[0-9a-f]{40}")
_RETRIED = (408, 429, 500, 502, 503, 504)


def hub_path(url: str) -> CheckpointPath:
    with _explained(url):
        kind, repository, revision, inside = _parsed(url)
    root = hub_folder(repository, revision, kind=kind)
    return root / inside if inside else root


def _parsed(url: str) -> tuple[str, str, str | None, str]:
    import huggingface_hub as hub

    if not hasattr(hub, "parse_hf_uri"):  # transformers 4 needs such an old client.
        old = hub.HfFileSystem().resolve_path(url)
        return old.repo_type, old.repo_id, old.revision, old.path_in_repo
    # The hub still serves names without an owner, such as gpt2, which the parser refuses.
    owner = "" if "/" in url.removeprefix("hf://").partition("@")[0] else "nobody/"
    try:
        uri = hub.parse_hf_uri(url.replace("hf://", f"hf://{owner}", 1))
    except ValueError as error:
        raise UsageError(
            f"{url!r} is not of the form hf://org/name[@revision][/path]. {error}"
        ) from error
    if uri.is_bucket:
        raise UsageError(f"{url} is a bucket, not a repository. Download it with `hf sync`.")
    return uri.type, uri.id.removeprefix(owner), uri.revision, uri.path_in_repo


def hub_folder(
    repository: str,
    revision: str | None = None,
    *,
    kind: str = "model",
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
) -> CheckpointPath:
    """A repository's top folder, at the commit that the revision names now."""
    snapshot = _Snapshot(repository, kind, revision or "main", token, cache_dir)
    with _explained(snapshot.url):
        snapshot.open(local_files_only)
    return snapshot.at("")


@dataclass
class _Snapshot:
    """One commit, so that all files belong together even if the branch moves."""

    id: str
    kind: str
    revision: str
    token: str | bool | None = field(repr=False)
    cache_dir: str | os.PathLike[str] | None
    commit: str = ""
    sizes: dict[str, int] = field(default_factory=dict)  # of every file
    paths: dict[str, HubPath] = field(default_factory=dict)
    serves_ranges: bool | None = None  # None until it was tried

    @property
    def url(self) -> str:
        kind = "" if self.kind == "model" else f"{self.kind}s/"
        return f"hf://{kind}{self.id}" + f"@{self.revision}" * (self.revision != "main")

    @property
    def options(self) -> dict[str, Any]:
        return {"repo_type": self.kind, "cache_dir": self.cache_dir}

    def at(self, path: str) -> HubPath:
        return self.paths.setdefault(path, HubPath(self, path))

    def open(self, local_files_only: bool) -> None:
        from huggingface_hub import constants, errors

        if local_files_only or constants.HF_HUB_OFFLINE:
            self._open_cached()
            return
        pinned = _COMMIT.fullmatch(self.revision)
        try:
            self.commit = self.revision if pinned else self._resolve()
            self.sizes = self._list()
        except errors.RevisionNotFoundError:
            raise
        except Exception as error:  # The hub is down, or refuses. Its client uses the cache too.
            current = self.commit
            try:
                self._open_cached()
            except errors.LocalEntryNotFoundError:
                raise error from None
            if self.commit != current:
                warn(
                    f"The hub did not tell what {self.url} is now ({type(error).__name__}), so "
                    f"the cached commit {self.commit} is read. It may be out of date, or not the "
                    "one that other ranks read. To rule that out, name a commit: hf://org/name@..."
                )

    def _resolve(self) -> str:
        """As ``repo_info``, which does not retry."""
        from huggingface_hub import constants

        revision = quote(self.revision, safe="")
        url = f"{constants.ENDPOINT}/api/{self.kind}s/{self.id}/revision/{revision}"
        commit: str = self.get(url).json()["sha"]
        if not _COMMIT.fullmatch(commit):
            raise CheckpointError(f"The hub gives {commit[:50]!r} as the commit of {self.url}.")
        return commit

    def _list(self) -> dict[str, int]:
        """A commit never changes, so the hub is asked for its files once."""
        import huggingface_hub as hub
        from huggingface_hub import constants, errors

        if cached_tree := getattr(hub, "get_cached_repo_tree", None):  # from snapshot_download
            with suppress(errors.CachedRepoTreeNotFoundError):
                return _sizes(cached_tree(self.id, revision=self.commit, **self.options))
        kept = Path(constants.HF_ASSETS_CACHE, "hyperinit", "listings", f"{self.commit}.json")
        with suppress(OSError, ValueError):
            return dict(json.loads(kept.read_bytes()))
        api = hub.HfApi(token=self.token)
        sizes = _sizes(
            api.list_repo_tree(self.id, recursive=True, revision=self.commit, repo_type=self.kind)
        )
        with suppress(OSError):  # The cache may be read-only.
            kept.parent.mkdir(parents=True, exist_ok=True)
            (draft := kept.with_name(uuid.uuid4().hex)).write_text(json.dumps(sizes))
            draft.replace(kept)
        return sizes

    def _open_cached(self) -> None:
        from huggingface_hub import snapshot_download

        # No pattern matches, so that a snapshot counts however few of its files were downloaded.
        options = {"local_files_only": True, "allow_patterns": [""], **self.options}
        folder = Path(snapshot_download(self.id, revision=self.commit or self.revision, **options))
        files = filter(Path.is_file, folder.rglob("*"))
        self.commit = folder.name
        self.sizes = {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}

    def get(self, url: str, span: str | None = None) -> Any:
        from huggingface_hub.utils import hf_raise_for_status, http_backoff

        hf_raise_for_status(response := http_backoff("GET", url, **self._request(span)))
        return response

    def get_range(self, path: str, offset: int, size: int) -> bytes | None:
        """Bytes from the offset on, or ``None`` from a mirror that ignores ranges."""
        from huggingface_hub import hf_hub_url, utils

        url = hf_hub_url(self.id, path, repo_type=self.kind, revision=self.commit)
        if self.serves_ranges is None and hasattr(utils, "http_stream_backoff"):
            # As a stream, since the answer may be the whole file.
            with utils.http_stream_backoff("GET", url, **self._request("0-0")) as probe:
                self.serves_ranges = probe.status_code != 200
        if self.serves_ranges is False:
            return None
        response = self.get(url, f"{offset}-{offset + size - 1}")
        as_asked = response.headers.get("Content-Range", "").startswith(f"bytes {offset}-")
        return bytes(response.content) if as_asked else None

    def _request(self, span: str | None) -> dict[str, Any]:
        from huggingface_hub.utils import build_hf_headers

        headers = build_hf_headers(token=self.token)
        if span:
            headers |= {"Range": f"bytes={span}", "Accept-Encoding": "identity"}
        retries = {"retry_on_status_codes": _RETRIED, **BACKOFF}
        return {"headers": headers, "timeout": TIMEOUT_SECONDS, **retries}

    def download(self, path: str) -> str:
        from huggingface_hub import hf_hub_download

        download = partial(hf_hub_download, self.id, path, token=self.token, **self.options)
        # Asking by the branch's name lets the cache answer for that name when offline.
        file: str = download(revision=self.revision)
        return file if self.commit in Path(file).parts else download(revision=self.commit)


def _sizes(tree: Any) -> dict[str, int]:
    return {entry.path: entry.size for entry in tree if hasattr(entry, "size")}


@contextmanager
def _explained(url: object) -> Iterator[None]:
    try:
        yield
    except (HyperinitError, HyperinitWarning):
        raise
    except ImportError as error:
        raise CheckpointError(f"{url} needs `pip install huggingface_hub`: {error}.") from error
    except Exception as error:  # huggingface_hub passes on those of its HTTP client.
        status = getattr(getattr(error, "response", None), "status_code", None)
        kind = CheckpointNotFoundError if status == 404 else CheckpointError
        cause = re.sub(r"(://[^\s?]*)\?\S*", r"\1", str(error))  # A query may be a signature.
        raise kind(f"{url} cannot be fetched: {type(error).__name__}: {cause}") from error


class HubPath(CheckpointPath):
    _may_download = True

    def __init__(self, snapshot: _Snapshot, path: str) -> None:
        self._snapshot, self._path = snapshot, path
        self._planned = self._fetched = 0  # in bytes

    def __str__(self) -> str:
        return f"{self._snapshot.url}/{self._path}".rstrip("/")

    def is_file(self) -> bool:
        return self._path in self._snapshot.sizes

    def is_folder(self) -> bool:
        return not self._path or (not self.is_file() and bool(self.names()))

    def names(self) -> list[str]:
        start = self._path and self._path + "/"
        inside = (file[len(start) :] for file in self._snapshot.sizes if file.startswith(start))
        return sorted({file.partition("/")[0] for file in inside})

    @property
    def parent(self) -> HubPath:
        return self._snapshot.at(posixpath.dirname(self._path))

    @property
    def size(self) -> int:
        if not self.is_file():
            raise CheckpointNotFoundError(f"{self} does not exist.")
        return self._snapshot.sizes[self._path]

    @cached_property
    def _local(self) -> LocalPath | None:
        from huggingface_hub import try_to_load_from_cache

        snapshot = self._snapshot
        with _explained(self):
            file = try_to_load_from_cache(
                snapshot.id, self._path, revision=snapshot.commit, **snapshot.options
            )
        return self._checked(file) if isinstance(file, str) else None

    @property
    def _version(self) -> object:
        return self._snapshot.commit

    def _checked(self, file: str) -> LocalPath:
        if (local := LocalPath(file)).size != self.size:
            raise CheckpointError(
                f"{local} is damaged: it has {local.size} bytes, and {self} has {self.size}. "
                f"Delete {os.path.realpath(file)!r} from the Hugging Face cache."
            )
        return local

    def _will_read(self, size: int, *, now: bool) -> None:
        self._planned += 0 if now else size
        needed = self._fetched + size if now else self._planned
        if self._local is None and needed >= DOWNLOAD_SHARE * self.size:
            self._download()

    def _download(self) -> LocalPath:
        with _explained(self):
            self._local = self._checked(abandonable(partial(self._snapshot.download, self._path)))
        return self._local

    def _child(self, relative: str) -> HubPath:
        return self._snapshot.at(posixpath.join(self._path, relative))

    def _read_into(self, offset: int, buffer: memoryview) -> None:
        # These are read whole, and the cache needs them to open the checkpoint offline.
        if self.size <= HEAD_BYTES or self._path.endswith((".json", ".metadata")):
            self._will_read(self.size, now=True)
        if self._local is None:
            read_by_requests(self, self._fetch, offset, buffer)
        else:
            self._local._read_into(offset, buffer)

    def _fetch(self, offset: int, size: int) -> bytes:
        with _explained(self):
            data = self._snapshot.get_range(self._path, offset, size)
        self._fetched += size
        return self._download().read(offset, size) if data is None else data

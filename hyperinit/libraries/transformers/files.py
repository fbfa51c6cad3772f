"""The weights' files that ``from_pretrained`` chooses, opened by their headers alone."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import torch

from hyperinit.api.opening import open_contents
from hyperinit.checkpoint.io.hub import hub_folder
from hyperinit.checkpoint.io.paths import CheckpointPath, LocalPath
from hyperinit.checkpoint.io.ranges import files_of
from hyperinit.checkpoint.loading.casting import dequantized_for
from hyperinit.checkpoint.stored.contents import Checkpoint
from hyperinit.checkpoint.stored.tensors import StoredTensor, recipe_of
from hyperinit.libraries.lazy_torch import shape_only
from hyperinit.platforms.torch.blocks import defers

_WEIGHTS = (".safetensors", ".bin")
_HUB_OPTIONS = ("token", "cache_dir", "local_files_only")


class _Search:
    """One search of the library's for a model's files."""

    def __init__(self) -> None:
        self.on_hub: dict[str, CheckpointPath] = {}  # by the text that the library was given
        self.hub_folder: CheckpointPath | None = None
        self.index: str | None = None


_SEARCH: ContextVar[_Search | None] = ContextVar("search", default=None)


class WeightsFile(str):
    """What the library takes for a local file's path. Its values are not to be read."""

    name: str
    checkpoint: Checkpoint  # all of it, of which the file may be one shard
    is_first: bool


def stored_in(files: Iterable[str]) -> dict[str, StoredTensor]:
    """The library may add files of its own to those that its search found."""
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        if not isinstance(file, WeightsFile):
            tensors |= Checkpoint(open_contents(file), {})
        elif file.is_first:
            tensors |= file.checkpoint
    return dequantized_for((), tensors)


def searching(original: Callable[..., Any]) -> Callable[..., Any]:
    """For the function that gives the files, and the metadata of their index."""

    @functools.wraps(original)
    def search(*args: Any, **kwargs: Any) -> Any:
        if not defers():
            return original(*args, **kwargs)
        token = _SEARCH.set(state := _Search())
        try:
            paths, metadata = original(*args, **kwargs)
        finally:
            _SEARCH.reset(token)
        return (_opened(paths, state) if paths else paths), metadata

    return search


def _opened(paths: list[str], search: _Search) -> list[WeightsFile]:
    main = search.on_hub.get(paths[0]) or LocalPath(search.index or paths[0])
    if search.hub_folder and search.index:
        main = search.hub_folder / os.path.basename(search.index)
    checkpoint = Checkpoint(open_contents(main), {})
    files = [WeightsFile(path) for path in paths]
    for file in files:
        file.name, file.checkpoint = os.path.basename(file), checkpoint
        file.is_first = file is files[0]
    return files


def noting_the_index(original: Callable[..., Any]) -> Callable[..., Any]:
    """For the function that lists an index's shards."""

    @functools.wraps(original)
    def shards(model_name: Any, index: str, *args: Any, **kwargs: Any) -> Any:
        if search := _SEARCH.get():
            search.index = index
        return original(model_name, index, *args, **kwargs)

    return shards


def without_downloads(original: Callable[..., Any]) -> Callable[..., Any]:
    """For the function that fetches files from the hub. It gives ``None`` for absent ones."""

    @functools.wraps(original)
    def fetch(path_or_repo_id: Any, filenames: list[str], *args: Any, **kwargs: Any) -> Any:
        search = _SEARCH.get()
        on_hub = search is not None and not os.path.isdir(path_or_repo_id)
        if not (search and on_hub and all(name.endswith(_WEIGHTS) for name in filenames)):
            return original(path_or_repo_id, filenames, *args, **kwargs)
        if search.hub_folder is None:
            options = {name: kwargs[name] for name in _HUB_OPTIONS if name in kwargs}
            top = hub_folder(str(path_or_repo_id), _commit(kwargs.get("revision")), **options)
            search.hub_folder = top / kwargs["subfolder"] if kwargs.get("subfolder") else top
        paths = {str(path): path for path in (search.hub_folder / name for name in filenames)}
        search.on_hub |= paths
        # A shard that is absent is reported when the index is opened.
        return list(paths) if search.index or all(p.is_file() for p in paths.values()) else None

    return fetch


def _commit(revision: Any) -> str | None:
    """The hub's client may give a branch's name that carries the commit it was resolved to."""
    return None if revision is None else str(getattr(revision, "resolved", revision))


def by_headers(original: Callable[..., Any]) -> Callable[..., Any]:
    """For the function that reads one file, which is asked for names, shapes and dtypes."""

    @functools.wraps(original)
    def read(file: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(file, WeightsFile):
            return original(file, *args, **kwargs)
        found: dict[str, torch.Tensor] = {
            key: shape_only(tensor.shape, tensor.dtype)
            for key, tensor in file.checkpoint.items()
            if any(each.name == file.name for each in files_of(recipe_of(tensor)))
        }
        # In the library's order, since it takes the model's dtype from the first tensor.
        return dict(sorted(found.items())) if file.endswith(".safetensors") else found

    return read

"""Tells apart the three containers that ``torch.save`` has written."""

from __future__ import annotations

from hyperinit.checkpoint.formats import torch_legacy, torch_zip
from hyperinit.checkpoint.formats.torch_tensors import Saved
from hyperinit.checkpoint.io.damage import parsing
from hyperinit.checkpoint.io.paths import CheckpointPath


def is_saved(file: CheckpointPath) -> bool:
    is_old = torch_legacy.is_run_of_pickles(file.head) or torch_legacy.is_tar(file.head)
    return is_old or torch_zip.is_archive(file)


def read_saved(file: CheckpointPath) -> Saved:
    with parsing(file, "a file of torch.save"):
        if file.head.startswith(b"PK"):
            return torch_zip.read_archive(file, range(file.size))
        if torch_legacy.is_tar(file.head):
            return torch_legacy.read_tar(file)
        if torch_legacy.is_run_of_pickles(file.head):
            return torch_legacy.read_run_of_pickles(file)
        raise ValueError(f"it starts with {file.head[:24]!r}")

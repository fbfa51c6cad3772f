"""What Megatron's ``torch_dist`` adds to ``torch.distributed.checkpoint``."""

from __future__ import annotations

from collections.abc import Callable

from hyperinit.checkpoint.formats.pickled_tensors import incidental, tensors_in
from hyperinit.checkpoint.formats.pickled_values import values_in
from hyperinit.checkpoint.formats.torch_containers import read_saved
from hyperinit.checkpoint.formats.torch_tensors import Saved
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.stored.nesting import Keys
from hyperinit.checkpoint.stored.tensors import StoredTensor

_TRACKER = "latest_checkpointed_iteration.txt"


def last_iteration(path: CheckpointPath) -> CheckpointPath:
    """The folder that a run's tracker names, or else the path itself."""
    if _TRACKER not in (names := path.names()):
        return path
    text = (path / _TRACKER).head.decode("utf-8-sig", "replace").strip()
    name = text if text == "release" else f"iter_{text:0>7}"
    return path / name if name in names else path


def _common(folder: CheckpointPath) -> Saved | None:
    """Whatever is not sharded is in a file of its own."""
    is_megatrons = {"metadata.json", "common.pt"} <= set(folder.names())
    return read_saved(folder / "common.pt") if is_megatrons else None


def common_tensors(folder: CheckpointPath) -> dict[Keys, StoredTensor]:
    saved = _common(folder)
    found = tensors_in(saved.tree, saved.file, saved.tensor_of) if saved else {}
    return {keys: incidental(tensor) for keys, tensor in found.items()}


def common_values(folder: CheckpointPath) -> dict[Keys, Callable[[], object]]:
    saved = _common(folder)
    return values_in(saved.tree, saved.file, saved.tensor_of) if saved else {}

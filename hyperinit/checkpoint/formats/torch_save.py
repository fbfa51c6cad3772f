"""``torch.save``: a pickle and raw storages, in a zip archive or in an older container."""

from __future__ import annotations

from collections.abc import Callable

from hyperinit.checkpoint.formats.interface import CheckpointFormat
from hyperinit.checkpoint.formats.pickled_values import values_in
from hyperinit.checkpoint.formats.torch_containers import is_saved, read_saved
from hyperinit.checkpoint.formats.torch_ranks import read_with_other_ranks
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.stored.nesting import Keys
from hyperinit.checkpoint.stored.tensor_parallel import Parts
from hyperinit.checkpoint.stored.tensors import StoredTensor


class TorchSave(CheckpointFormat):
    name = "torch"

    def recognizes(self, path: CheckpointPath) -> bool:
        return is_saved(path)

    def read(self, path: CheckpointPath) -> dict[Keys, StoredTensor | Parts]:
        return read_with_other_ranks(path)

    def _plain_values(self, path: CheckpointPath) -> dict[Keys, Callable[[], object]]:
        saved = read_saved(path)
        return values_in(saved.tree, path, saved.tensor_of)

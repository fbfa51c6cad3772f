"""``convert --like``: the files that transformers' ``save_pretrained`` writes for a model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from operator import itemgetter
from typing import TYPE_CHECKING

from hyperinit.checkpoint.formats import writing
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.stored.scales import dequantized
from hyperinit.checkpoint.stored.tensors import StoredTensor
from hyperinit.cli.reading import common_saver
from hyperinit.cli.result import Result
from hyperinit.core.dtypes import DType
from hyperinit.core.errors import BackendError, MismatchError, UsageError

if TYPE_CHECKING:
    from hyperinit.libraries.transformers.saving import Saved

METADATA = {"format": "pt"}


def arranged(
    model: CheckpointPath, tensors: Mapping[str, StoredTensor], dtype: DType | None
) -> Saved:
    """The tensors under the names, and in the layout, of the model's files."""
    if not model.is_folder():
        raise UsageError(f"--like takes the folder of a model's config.json, and {model} is none.")
    if (saver := common_saver(tensors.values())) not in (None, "torch"):
        raise UsageError(f"--like takes PyTorch's tensors, and these have {saver}'s layout.")
    try:
        from hyperinit.libraries.transformers.saving import as_saved
    except ImportError as error:
        raise BackendError(f"--like needs `pip install torch transformers`: {error}.") from error
    try:
        return as_saved(model, tensors, dtype)
    except MismatchError as error:
        if dequantized(tensors).keys() == tensors.keys():
            raise
        raise UsageError("The source is quantised, so --like needs --dequantize.") from error


def as_pretrained(saved: Saved, tensors: writing.Tensors, limit: int | None) -> Result:
    """Dealt out to files by the function that ``save_pretrained`` uses."""
    from huggingface_hub import split_state_dict_into_shards_factory

    def storage(name: str) -> tuple[object, int]:
        which, elements = saved.storages.get(name, (name, math.prod(tensors[name].shape)))
        return which, elements * tensors[name].dtype.itemsize

    split = split_state_dict_into_shards_factory(
        {name: storage(name) for name in tensors},
        get_storage_id=itemgetter(0),
        get_storage_size=itemgetter(1),
        filename_pattern=writing.STEM + "{suffix}.safetensors",
        max_shard_size=limit or saved.max_shard_size,
    )
    shards = {
        file: {name: tensors[name] for name in names}
        for file, names in split.filename_to_tensors.items()
    }
    index = writing.index_of(shards)
    index["metadata"]["total_parameters"] = saved.parameters
    indexes = {writing.index_name(writing.STEM): index} if split.is_sharded else {}
    return Result(shards, METADATA, indexes)

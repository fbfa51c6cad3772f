"""The ``config.json`` that lies beside a checkpoint, and the model that it describes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import transformers

from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.loading.library import folder_of
from hyperinit.checkpoint.stored.config import config_in
from hyperinit.checkpoint.stored.tensors import StoredTensor
from hyperinit.core.errors import CheckpointError
from hyperinit.platforms.torch.blocks import suspended


def saved_configuration(tensors: Mapping[str, StoredTensor]) -> dict[str, Any]:
    """Empty unless transformers' configuration lies beside the tensors' files."""
    try:
        settings = config_in(folder_of(tensors.values()))
    except CheckpointError:
        return {}
    return settings if "model_type" in settings else {}


def described_model(folder: CheckpointPath) -> Any:
    """A folder's model on PyTorch's meta device. No code from the folder is run."""
    settings = config_in(folder)
    if "model_type" not in settings:
        raise CheckpointError(f"{folder} has no config.json of a model of transformers.")
    name = next(iter(settings.get("architectures") or ()), "")
    kind = getattr(transformers, name, None)
    if kind is None:
        raise CheckpointError(
            f"{folder}/config.json names {f'the class {name}' if name else 'no class'} under "
            f"'architectures', and one of transformers {transformers.__version__} is needed."
        )
    with suspended(), torch.device("meta"):
        return kind(kind.config_class.from_dict(settings))

"""One model for each architecture in transformers, shrunk from its default configuration."""

from __future__ import annotations

import copy
import functools
import importlib
import os
import pickle
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import (
    CONFIG_MAPPING,
    CONFIG_MAPPING_NAMES,
    model_type_to_module_name,
)
from transformers.utils import import_utils

from zoo import results
from zoo.cases import Case
from zoo.shrinking import shrunk
from zoo.timm_import import import_timm

# A head holds the base model, and adds the ties and the unusual initialisers. The first one wins.
_HEADS = (
    "ForConditionalGeneration", "ForObjectDetection", "ForPreTraining", "ForCausalLM", "LMHead",
    "Segmentation", "ForMaskedLM", "ForCTC", "ForImageClassification", "For", "Model",
)  # fmt: skip


def cases() -> list[Case]:
    """The types that an Auto class builds, and all types of a folder that has none of those."""
    with suppress(ImportError):
        allow_timm()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    importlib.import_module("transformers.models.llava.modeling_llava")  # What most models import.
    folders = {model_type_to_module_name(name) for name in _auto_classes()}
    return [
        case(name)
        for name in CONFIG_MAPPING_NAMES
        if name in _auto_classes() or model_type_to_module_name(name) not in folders
    ]


def case(model_type: str) -> Case:
    def build() -> PreTrainedModel:
        model_class, config = small(model_type)
        return model_class(copy.deepcopy(config))

    return Case(model_type, build, 3, lambda: small(model_type)[0](CONFIG_MAPPING[model_type]()))


@functools.cache
def small(model_type: str) -> tuple[type[PreTrainedModel], PreTrainedConfig]:
    """A class and its shrunk configuration. The search for them is most of a model's time."""
    folder = os.environ.get(results.FOLDER_VARIABLE)
    kept = folder and Path(folder, f"shrunk-{transformers.__version__}", f"{model_type}.pickle")
    if kept and kept.exists():
        return pickle.loads(kept.read_bytes())
    found = _shrunk(model_type)
    if kept:
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_bytes(pickle.dumps(found))
    return found


def _shrunk(model_type: str) -> tuple[type[PreTrainedModel], PreTrainedConfig]:
    *heads, last = _model_classes(model_type)
    for model_class in heads:
        with suppress(Exception):  # A head may need more than the default configuration.
            return model_class, shrunk(model_class, CONFIG_MAPPING[model_type]())
    return last, shrunk(last, CONFIG_MAPPING[model_type]())


def allow_timm() -> None:
    """Some default backbones come from timm, which transformers refuses without torchvision."""
    import_timm()
    with patch.object(import_utils, "is_torchvision_available", lambda: True):
        import_utils.is_timm_available.cache_clear()
        import_utils.is_timm_available()  # It keeps its answer.


@functools.cache
def _auto_classes() -> dict[str, set[str]]:
    found: dict[str, set[str]] = {}
    for name, mapping in vars(modeling_auto).items():
        if name.startswith("MODEL_") and name.endswith("_NAMES"):
            for model_type, names in mapping.items():
                found.setdefault(model_type, set()).update(
                    [names] if isinstance(names, str) else names
                )
    return found


def _model_classes(model_type: str) -> list[type[PreTrainedModel]]:
    folder = importlib.import_module(f"transformers.models.{model_type_to_module_name(model_type)}")
    names = _auto_classes().get(model_type) or {
        name for name in folder.__all__ if any(head in name for head in _HEADS)
    }
    classes = [
        getattr(transformers, name)
        for name in sorted(names, key=lambda name: ([head not in name for head in _HEADS], name))
        if "PreTrainedModel" not in name
    ]
    config_class = CONFIG_MAPPING[model_type]
    own = [each for each in classes if getattr(each, "config_class", None) is config_class]
    if not own and model_type not in _auto_classes():
        raise LookupError(f"No model takes a {config_class.__name__}.")
    return own or classes

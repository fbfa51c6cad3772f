"""Each model class that diffusers exports, shrunk from the defaults of its constructor."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

import diffusers
from diffusers import ModelMixin
from transformers import PreTrainedConfig

from zoo.pretrained.compare import Saved, moved
from zoo.shrinking import shrunk


def cases() -> dict[str, Saved]:
    diffusers.utils.logging.set_verbosity(diffusers.utils.logging.CRITICAL)
    exported = {name: getattr(diffusers.models, name) for name in diffusers.models.__all__}
    return {
        name: case(kind)
        for name, kind in sorted(exported.items())
        if isinstance(kind, type) and issubclass(kind, ModelMixin) and hasattr(kind, "from_config")
    }


def case(kind: type[ModelMixin]) -> Saved:
    arguments = inspect.signature(kind).parameters.values()
    defaults = {each.name: each.default for each in arguments if each.default is not each.empty}

    def build(settings: PreTrainedConfig) -> Any:
        return kind(**{name: vars(settings)[name] for name in defaults})

    def save(folder: Path) -> None:
        vars(settings := PreTrainedConfig()).update(defaults)
        moved(build(shrunk(build, settings))).save_pretrained(folder)

    return Saved(
        save,
        theirs=kind.from_pretrained,
        empty=lambda folder: kind.from_config(kind.load_config(folder)),
        in_block=False,
    )

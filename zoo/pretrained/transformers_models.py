"""The models of `zoo.transformers_models`, as ``save_pretrained`` writes them."""

from __future__ import annotations

from pathlib import Path

from transformers import PreTrainedModel

from zoo import transformers_models
from zoo.pretrained.compare import Saved, moved


def cases() -> dict[str, Saved]:
    return {each.name: case(each.name) for each in transformers_models.cases()}


def case(model_type: str) -> Saved:
    def kind() -> type[PreTrainedModel]:
        return transformers_models.small(model_type)[0]

    def save(folder: Path) -> PreTrainedModel:
        model = moved(transformers_models.case(model_type).build())
        model.save_pretrained(folder)
        return model

    def empty(folder: Path) -> PreTrainedModel:
        return kind()(type(transformers_models.small(model_type)[1]).from_pretrained(folder))

    return Saved(save, lambda folder: kind().from_pretrained(folder), empty)

"""The `Library` for transformers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from types import ModuleType
from typing import Any

import transformers
from transformers import PreTrainedModel

from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.loading.library import Library
from hyperinit.checkpoint.stored.tensors import StoredTensor, saver_of
from hyperinit.core.dtypes import DType
from hyperinit.core.errors import CheckpointError, warn
from hyperinit.core.filling.backend import TensorInfo
from hyperinit.libraries.transformers import for_version, ties
from hyperinit.libraries.transformers.configuration import described_model, saved_configuration
from hyperinit.libraries.transformers.sources import Source

# What asking a release with other private names raises.
_OTHER_VERSION = (AttributeError, ImportError, TypeError)


class Transformers(Library):
    @property
    def _rules(self) -> ModuleType:
        return for_version("rules")

    def owns(self, layer: Any) -> bool:
        return isinstance(layer, PreTrainedModel)

    def to_model(
        self, model: Any, tensors: Mapping[str, StoredTensor], wanted: Mapping[str, TensorInfo]
    ) -> Mapping[str, StoredTensor | None]:
        try:
            return self._to_model(model, tensors, wanted)
        except _OTHER_VERSION as error:
            # Version 4 only renames, so a rule that is left out shows as a missing tensor.
            if not transformers.__version__.startswith("4."):
                warn(
                    f"The loading rules of transformers {transformers.__version__} cannot be "
                    f"applied ({error!r}), so the checkpoint is taken as it is. A few "
                    "architectures need their weights permuted: compare with from_pretrained."
                )
            return tensors

    def _to_model(
        self, model: Any, tensors: Mapping[str, StoredTensor], wanted: Mapping[str, TensorInfo]
    ) -> dict[str, StoredTensor | None]:
        specs = {name: info.spec for name, info in wanted.items() if info.persistent}
        found = self._sources(model, tensors, specs)
        result: dict[str, StoredTensor | None] = dict(
            self._rules.converted(model, found, tensors, specs)
        )
        used = {key for source in found.values() for key in source.patterns}
        absent = [name for name in specs if name not in result]
        left = [key for key in tensors if key not in used and key not in result]
        if not absent and not left:
            return result
        missing, unexpected = map(set, self._rules.complaints(model, absent, left))
        result |= {name: None for name in absent if name not in missing}
        return result | {key: tensors[key] for key in left if key in unexpected or key in wanted}

    def _sources(
        self, model: Any, tensors: Mapping[str, StoredTensor], names: Mapping[str, object]
    ) -> dict[str, Source]:
        """The rules are for what ``save_pretrained`` wrote, not for a model's own state.

        Some rules permute a weight and keep its name. So where all names are the model's already,
        only the library's configuration beside the files tells the two apart.
        """
        by_rules: dict[str, Source] = self._rules.sources(model, tensors, names)
        taken = sum(len(source.patterns) for source in by_rules.values())
        converts = any(source.converter for source in by_rules.values())
        foreign = converts and not {*map(saver_of, tensors.values())} <= {None, "torch"}
        most_as_named = min(len(names), len(tensors))
        if not foreign and (taken > most_as_named if converts else taken == most_as_named):
            return by_rules
        as_named: dict[str, Source] = self._rules.sources(model, tensors, names, ())
        gain = taken - len(as_named)
        if foreign or (converts and gain == 0 and not saved_configuration(tensors)):
            return as_named
        return by_rules if gain >= 0 else as_named

    def to_files(self, model: Any, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
        saved: dict[str, StoredTensor] = self._rules.reverted(model, tensors)
        return saved

    def _whole_model(self, layers: Sequence[Any], folder: CheckpointPath) -> Any | None:
        classes = {kind for layer in layers for kind in type(layer).__mro__}
        if not any(kind.__module__.startswith("transformers.models.") for kind in classes):
            return None
        try:
            return described_model(folder)
        except CheckpointError:
            return None

    def _untied(
        self, model: Any, tensors: Mapping[str, StoredTensor], wanted: Mapping[str, TensorInfo]
    ) -> AbstractContextManager[bool]:
        return ties.untied(model, tensors, wanted)

    def _kept_in_float32(self, model: Any, names: Sequence[str], dtype: DType) -> Iterable[str]:
        with suppress(*_OTHER_VERSION):
            return list(self._rules.kept_in_float32(model, names, dtype))
        return ()

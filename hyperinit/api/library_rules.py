"""What `load` and `materialize` ask of the model libraries that are imported."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

from hyperinit.checkpoint.loading.fitting import Entry
from hyperinit.checkpoint.loading.translating import LibraryModel, library_models, translate
from hyperinit.checkpoint.stored.tensor_parallel import Parts
from hyperinit.checkpoint.stored.tensors import with_saver
from hyperinit.core.dtypes import DType
from hyperinit.core.filling.targets import Target
from hyperinit.plugins.registry import KnownBackend, registry


class Translated(NamedTuple):
    targets: list[Target]
    entries: dict[str, Entry]  # Each stored tensor says who saved it, ``saved_by`` considered.
    optional: set[Target]  # A library's loader does without them.


@contextmanager
def library_rules(
    known: KnownBackend,
    model: object,
    targets: list[Target],
    entries: dict[str, Entry],
    saved_by: str | None,
    find_targets: Callable[[], list[Target]],
) -> Iterator[Translated]:
    """The checkpoint as the model's libraries read it. An error inside leaves the model unchanged.

    A library may undo a tie that the files contradict. ``find_targets`` is then called again.
    """
    if saved_by is not None:
        entries = {key: _saved_by(saved_by, entry) for key, entry in entries.items()}
    models = _models_in(known, model, targets, entries)
    entries, applied = translate(models, targets, entries, known.name)
    optional = {id(target.info.tensor) for each in applied for target in each.optional}
    with ExitStack() as stack:
        for each in applied:
            owner, stored = each.source, each.tensors_in(entries)
            if stack.enter_context(owner.library._untied(owner.model, stored, owner.wanted)):
                targets = find_targets()
        yield Translated(
            targets, entries, {each for each in targets if id(each.info.tensor) in optional}
        )


def kept_in_float32(
    known: KnownBackend, model: object, targets: Sequence[Target], dtype: DType
) -> list[Target]:
    """The tensors that their libraries leave in float32 when they load a model in ``dtype``."""
    kept = (
        each.targets[name]
        for each in _models_in(known, model, targets, {})
        for name in each.library._kept_in_float32(each.model, list(each.targets), dtype)
    )
    return list(dict.fromkeys(kept))


def _models_in(
    known: KnownBackend, model: object, targets: Sequence[Target], entries: Mapping[str, Entry]
) -> list[LibraryModel]:
    libraries = [each.rules() for each in registry().libraries.values() if each.imported]
    layers = list(known.adapter()._layers(model)) if libraries else []
    return list(library_models(libraries, layers, targets, entries))


def _saved_by(saver: str, entry: Entry) -> Entry:
    if isinstance(entry, Parts):
        return replace(entry, tensors=[with_saver(each, saver) for each in entry.tensors])
    return with_saver(entry, saver)

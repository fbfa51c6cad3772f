"""Honours the code with which a model's layers take part in loading.

What comes before the copy runs on lazy tensors, while the load is planned. The rest waits on the
layer until that is filled, which after ``defer=True`` is `materialize`'s doing.
"""

from __future__ import annotations

import functools
from collections import Counter, UserDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

from hyperinit.api.checkpoint_argument import as_stored
from hyperinit.api.waiting_hooks import wait
from hyperinit.checkpoint.loading.combining import same_values
from hyperinit.checkpoint.loading.extras import Extras, is_extra_state, restored
from hyperinit.checkpoint.loading.fitting import Entry, saver_in
from hyperinit.checkpoint.loading.names import Matches
from hyperinit.checkpoint.loading.policies import Policy
from hyperinit.checkpoint.loading.report import LoadReport
from hyperinit.checkpoint.stored.tensors import StoredTensor, recipe_of
from hyperinit.core.errors import CheckpointError, MismatchError, listing, warn
from hyperinit.core.filling.backend import Backend
from hyperinit.core.filling.targets import Target
from hyperinit.core.names import Rename, renamed
from hyperinit.core.recipes.kinds import Unknown
from hyperinit.recording.load_hooks import EXTRA_STATE, IncompatibleKeys, LoadHooks

_NO_VALUES = (
    "was made by a load hook from a deferred tensor, which has no values yet. Materialise the "
    "model, and then load it."
)


@dataclass(frozen=True)
class _Unread:
    """A stored tensor, or the call that gives a plain value."""

    source: Any


class _State(UserDict[str, Any]):
    """A layer's state dictionary. A value is made when a hook first asks for it."""

    def __init__(self, sources: Mapping[str, Any], make: Callable[[Any], Any]) -> None:
        super().__init__({key: _Unread(source) for key, source in sources.items()})
        self._make = make
        self.made: dict[int, tuple[Any, Any]] = {}  # by a value's id: it, and its source

    def __getitem__(self, key: str) -> Any:
        if isinstance(unread := self.data[key], _Unread):
            self.data[key] = value = self._make(unread.source)
            self.made[id(value)] = value, unread.source
        return self.data[key]


@dataclass
class _Layer:
    """One layer's part in one load. It refers to no layer, so that copies of the model share it."""

    hooks: LoadHooks
    prefix: str  # of its tensors' names in the model
    stored: str  # of their keys in the checkpoint
    metadata: dict[str, Any]
    label: str
    sources: dict[str, Any] = field(default_factory=dict)  # as its loader got them
    extra: dict[str, Any] = field(default_factory=dict)
    is_absent: bool = False  # The checkpoint has nothing for it, and its loader cannot do without.
    keys: IncompatibleKeys = field(default_factory=lambda: IncompatibleKeys([], []))

    def value(self, layer: Any, source: Any, *, lazy: bool = False) -> Any:
        if isinstance(source, StoredTensor):
            return self.hooks.tensor_of(recipe_of(source), lazy=lazy)

        @functools.cache
        def present_extra_state() -> Any:
            with suppress(Exception), self.hooks.outside_blocks():
                return layer.get_extra_state()

        return restored(source(), present_extra_state, functools.partial(self.value, layer))

    def with_state(self, layer: Any, call: Callable[[_State], Any]) -> tuple[_State, Any]:
        """Lazy tensors cannot do all that real ones can, so a failure gets a second try."""
        state = _State(self.sources, functools.partial(self.value, layer, lazy=True))
        try:
            return state, call(state)
        except Exception:
            if not state.made:
                raise
        state = _State(self.sources, functools.partial(self.value, layer))
        return state, call(state)

    def finish(self, layer: Any) -> None:
        extra = {key: self.value(layer, source) for key, source in self.extra.items()}
        if not self.hooks.overrides(layer):
            with self.hooks.outside_blocks():
                for value in extra.values():
                    layer.set_extra_state(value)
            return
        arguments = self.prefix, dict(self.metadata), extra
        try:
            self.with_state(layer, lambda state: self.hooks.finish(layer, state, *arguments))
        except Exception as error:
            raise MismatchError(f"The model is filled, but {self.failure(error)}") from error

    def run_post_hooks(self, layer: Any) -> None:
        self.hooks.run_post_hooks(layer, self.keys)

    def failure(self, error: Exception) -> str:
        return f"the loading code of {self.label} failed: {type(error).__name__}: {error}"


class HookedLayers:
    """The layers that have loading code of their own, parents first, and what it has made."""

    def __init__(
        self, backend: Backend, hooks: LoadHooks, layers: Sequence[tuple[str, Any]]
    ) -> None:
        self._backend, self._hooks, self._layers = backend, hooks, layers
        self._parts: list[_Layer] = []
        self._without_extra_state: list[str] = []
        self._deferred: dict[int, Target] = {}
        self.optional: set[str] = set()  # the names of tensors that a layer does without

    def apply(
        self,
        targets: Sequence[Target],
        entries: Mapping[str, Entry],
        matches: Matches,
        extras: Extras,
        rename: Rename,
        undo: ExitStack,
    ) -> dict[str, Entry]:
        """The entries as the layers would copy them."""
        self._deferred = {id(t.info.tensor): t for t in targets if t.deferred}
        tensors = {key: entry for key, entry in entries.items() if not is_extra_state(key)}
        sources: dict[str, Any] = {**tensors, **extras.values}
        prefixes, taken = _StoredPrefixes(matches, sources, rename), set()
        for prefix, layer in self._layers:
            stored, name = prefixes.of(prefix), prefix[:-1]
            label = f"{name!r} ({type(layer).__name__})" if name else type(layer).__name__
            metadata = extras.versions.get(stored[:-1], {})
            self._parts.append(part := _Layer(self._hooks, prefix, stored, metadata, label))
            if self._hooks.prepares(layer):
                self._prepare(part, layer, sources, undo)
            if self._hooks.takes_extra_state(layer):
                taken.add(stored + EXTRA_STATE)
                self._take_extra_state(part, sources.get(stored + EXTRA_STATE))
        spare = {
            key: entry
            for key, entry in entries.items()
            if is_extra_state(key) and key.partition(EXTRA_STATE)[0] + EXTRA_STATE not in taken
        }
        return {key: each for key, each in sources.items() if not callable(each)} | spare

    def _prepare(self, part: _Layer, layer: Any, sources: dict[str, Any], undo: ExitStack) -> None:
        keys = [key for key in sources if key.startswith(part.stored)]
        if parts := [key for key in keys if not _is_single(sources[key])]:
            warn(
                f"The loading code of {part.label} does not see {listing(parts, 3)}, which lie in "
                "tensor-parallel files. Load the result of open_checkpoint, which joins them."
            )
        own = {
            part.prefix + key[len(part.stored) :]: key for key in keys if _is_single(sources[key])
        }
        part.sources = {name: sources.pop(key) for name, key in own.items()}
        try:
            state, result = part.with_state(
                layer,
                lambda state: self._hooks.prepare(
                    layer, state, part.prefix, dict(part.metadata), undo
                ),
            )
        except Exception as error:
            if not keys:  # Whether the layer may be absent is for `missing` to judge.
                part.is_absent = True
                return
            raise MismatchError(f"Nothing was loaded, since {part.failure(error)}") from error
        if result is None:
            result = state = _State(part.sources, callable)
            self._leave_to_layer(part, layer, state)
        tensors = (each for each in part.sources.values() if isinstance(each, StoredTensor))
        saver = next(map(saver_in, tensors), None)
        for name, value in (result.data if result is state else result).items():
            key = part.stored + name[len(part.prefix) :] if name.startswith(part.prefix) else name
            if target := self._deferred.get(id(value)):  # Its own tensor, as a default.
                self.optional.update({name} & {*target.own_names})
            else:
                sources[key] = self._source_of(value, state, saver)

    def _leave_to_layer(self, part: _Layer, layer: Any, state: _State) -> None:
        warn(
            f"The _load_from_state_dict of {part.label} does not call its base class's. Its "
            "tensors are loaded by name, and it is then called on them."
        )
        for info in (target.info for target in self._deferred.values()):
            if info.recipe and info.name.startswith(part.prefix):  # It may have written to them.
                self._backend._set_recipe(info, info.recipe)
        own = {part.prefix + name for name, _, _ in self._hooks.host.registered(layer)}
        self.optional |= own
        for name in state.keys() - own:
            if "." not in name[len(part.prefix) :]:
                del state.data[name]

    def _source_of(self, value: Any, state: _State, saver: str | None) -> Any:
        """What a hook has left under a key. What it only looked at is read by shard after all."""
        if isinstance(value, _Unread):
            return value.source
        recipe = self._hooks.recipe_of(value)
        if recipe is None and (tensor := as_stored(value)):
            recipe = recipe_of(tensor)
        if recipe is None:
            return lambda: value
        _, source = state.made.get(id(value), (None, None))
        alike = isinstance(source, StoredTensor) and source.dtype == recipe.dtype
        if alike and same_values(recipe, recipe_of(source)):
            return source
        if recipe.random:
            recipe = Unknown(recipe.shape, recipe.dtype, _NO_VALUES)
        return StoredTensor(recipe, saver)

    def _take_extra_state(self, part: _Layer, source: Callable[[], object] | None) -> None:
        if source is None:
            self._without_extra_state.append(part.prefix + EXTRA_STATE)
            return
        try:
            value = source if isinstance(source, StoredTensor) else source()
        except CheckpointError as error:
            warn(
                f"{part.label} keeps its extra state, since the stored one cannot be read. {error}"
            )
        else:
            part.extra[EXTRA_STATE] = lambda: value

    def warn_of_absent_extra_state(self, missing: Policy) -> None:
        if absent := [name for name in self._without_extra_state if missing.of([name]) == "error"]:
            warn(
                f"The checkpoint lacks {listing(absent)}, so those layers keep the extra state "
                "that they have. If that is meant, pass missing={'*_extra_state': 'skip'}."
            )

    def wait_for_fill(self, report: LoadReport) -> None:
        keys = IncompatibleKeys(report.missing + self._without_extra_state, [*report.unexpected])
        for part, (_, layer) in zip(self._parts, self._layers, strict=True):
            part.keys = keys
            if not part.is_absent:
                wait(layer, part)


def hooked_layers(backend: Backend, model: object) -> HookedLayers | None:
    """``None`` for most models, whose layers leave loading to their framework."""
    hooks: LoadHooks | None = backend._load_hooks(model)
    layers = [each for each in backend._layers(model) if hooks.has_any(each[1])] if hooks else []
    return HookedLayers(backend, hooks, layers) if hooks and layers else None


def _is_single(source: Any) -> bool:
    return isinstance(source, StoredTensor) or callable(source)


class _StoredPrefixes:
    """Tells where a layer lies in the checkpoint, from the names that have been paired."""

    def __init__(self, matches: Matches, keys: Collection[str], rename: Rename) -> None:
        self._rename = rename if isinstance(rename, Mapping) else None
        self._votes: dict[str, Counter[str]] = {}
        for target, copies in matches.copies.items():
            for name in target.own_names:
                for copy in copies:
                    for own, stored in _prefix_pairs(name, copy.key):
                        self._votes.setdefault(own, Counter())[stored] += 1
        wrapped = all(key.startswith("module.") for key in keys)
        self._votes.setdefault("", Counter(["module." if wrapped else ""]))

    def of(self, prefix: str) -> str:
        if (
            prefix not in self._votes
            and (new := renamed(f"{prefix}_", self._rename)) != f"{prefix}_"
        ):
            return new[:-1]
        known = prefix
        while known not in self._votes:
            known = known[: known.rfind(".", 0, -1) + 1]
        return self._votes[known].most_common(1)[0][0] + prefix[len(known) :]


def _prefix_pairs(name: str, key: str) -> Iterator[tuple[str, str]]:
    """What stands before each ending that the two share. Their last segments may differ."""
    ours, theirs = name.split(".")[:-1], key.split(".")[:-1]
    while True:
        yield "".join(f"{each}." for each in ours), "".join(f"{each}." for each in theirs)
        if not ours or not theirs or ours.pop() != theirs.pop():
            return

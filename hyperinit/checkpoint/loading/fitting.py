"""Makes a stored tensor ready for one tensor of a model, or says why it cannot be."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypeAlias

from hyperinit.checkpoint.io.ranges import FileRange, Unreadable
from hyperinit.checkpoint.loading import casting
from hyperinit.checkpoint.loading.combining import HeldPart, Opaque, same_values, sample_of
from hyperinit.checkpoint.loading.conventions import (
    Conventions,
)
from hyperinit.checkpoint.loading.names import Copy, Matches
from hyperinit.checkpoint.loading.orienting import Misfit, Orienter
from hyperinit.checkpoint.stored.chunks import Chunks
from hyperinit.checkpoint.stored.tensor_parallel import Parts, join_all, split_dims
from hyperinit.checkpoint.stored.tensors import StoredTensor, recipe_of, saver_of, scaling_of
from hyperinit.core.errors import UsageError, listing, warn
from hyperinit.core.filling.backend import Backend
from hyperinit.core.filling.targets import Target
from hyperinit.core.layout.plans import segments_of
from hyperinit.core.recipes.base import Context, Recipe, walk
from hyperinit.core.recipes.joining import Spans, cut
from hyperinit.core.recipes.kinds import unknown_in

Entry: TypeAlias = StoredTensor | Parts

_PLAIN_RANGES = (FileRange, Chunks)  # To look into the second would make all of its chunks.


def untied(first: str, second: str) -> str:
    return (
        f"The model ties {first!r} and {second!r}, but the checkpoint has different values for "
        "them. Untie the model, or drop one of them from the checkpoint."
    )


def saver_in(entry: Entry) -> str | None:
    return saver_of(entry.tensors[0] if isinstance(entry, Parts) else entry)


def _rarities_in(recipe: Recipe) -> list[Recipe]:
    """The steps that may stop a load. Stacked experts have thousands of others."""
    found: dict[Recipe, None] = {}
    level = [recipe]
    while level:
        found |= dict.fromkeys(level)
        opened = (step for step in level if type(step) not in _PLAIN_RANGES)
        level = list({each: None for step in opened for each in step.inputs if each not in found})
    kinds = {kind for kind in {*map(type, found)} if issubclass(kind, Unreadable | HeldPart)}
    return [step for step in found if type(step) in kinds] if kinds else []


@dataclass
class Fitter:
    """A checkpoint's entries, as seen by a model of one framework."""

    backend: Backend
    targets: Sequence[Target]
    entries: Mapping[str, Entry]
    own: Conventions
    savers: Mapping[str, Conventions]
    matches: Matches
    defer: bool = False  # The layout may still change, and nothing is to be read.
    reads: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.orienter = Orienter(self.entries, self.matches, self.own, self.savers)
        self._scales = casting.scales_among(self.matches.unexpected)
        self._known_dims = split_dims(
            [entry for entry in self.entries.values() if isinstance(entry, Parts)], {}
        )
        self._dims: dict[Parts, int | None] = {}
        self._fused: list[str] = []

    def fitted(self, target: Target, copy: Copy) -> Recipe:
        """The whole stored tensor in the model's orientation. Its shape may not be the model's."""
        entry = self.entries[copy.key]
        rarities: list[Recipe] = []
        for stored in entry.tensors if isinstance(entry, Parts) else [entry]:
            rarities += _rarities_in(recipe_of(stored))
            self._check_values(target, copy.key, stored, rarities)
        whole = self._joined(target, copy, entry) if isinstance(entry, Parts) else entry
        recipe = self.orienter.oriented(target, copy, whole)
        steps = walk(recipe) if rarities else ()
        held = next((each for each in steps if isinstance(each, HeldPart)), None)
        if held and not (
            recipe is held
            and not self.defer
            and held.shape == target.spec.shape
            and held.covers(target.spans)
        ):
            raise Misfit(
                f"{copy.key!r} is a distributed tensor, and this process lacks parts of it that "
                f"{target.info.name!r} needs. Gather it first, or save it and load the files."
            )
        return recipe

    def check_ties(self, target: Target, recipes: Mapping[str, Recipe]) -> None:
        """A rank compares its own part, and a sample that lets the others come to its verdict."""
        (first_key, first), *others = recipes.items()
        if self.defer or isinstance(first, Opaque):
            parts: list[Spans] = []
        elif first.shape != target.spec.shape or first.shape == target.local_shape:
            parts = [[[range(size)] for size in first.shape]]
        elif any(isinstance(recipe, HeldPart) for recipe in recipes.values()):
            parts = [target.spans]
        else:
            parts = [sample_of(first.shape), target.spans]
        for key, other in others:
            if other.shape != first.shape or not all(
                same_values(cut(first, spans), cut(other, spans), Context(reads=self.reads))
                for spans in parts
            ):
                raise Misfit(untied(first_key, key))

    def warn_of_assumptions(self) -> None:
        self.orienter.warn_of_conv1d()
        if self._fused:
            warn(
                f"Each tensor-parallel file is taken to hold its share of every segment of "
                f"{listing(self._fused, 3)}, as parallel layers save it. If the files were instead "
                "cut from the whole tensor, load the result of open_checkpoint(split=)."
            )

    def is_copied(self, key: str) -> bool:
        """Whether each of several tensor-parallel files holds the tensor whole."""
        entry = self.entries[key]
        return isinstance(entry, Parts) and self._dims.get(entry, 0) is None

    def warn_of_differing_copies(self) -> None:
        """For tensors that each of several tensor-parallel files holds whole."""
        join_all(self._dims, Context(reads=self.reads))

    def _check_values(
        self, target: Target, key: str, stored: StoredTensor, rarities: Sequence[Recipe]
    ) -> None:
        recipe = recipe_of(stored)
        info = target.info
        copied = isinstance(recipe, Opaque) and self.backend._is_opaque(info.tensor)
        unreadable = next((each for each in rarities if isinstance(each, Unreadable)), None)
        if not copied and (cause := unreadable or unknown_in(recipe)):
            raise Misfit(f"{key!r} {cause.reason}")
        try:
            self.backend._check_load(info, recipe.tensor if isinstance(recipe, Opaque) else None)
        except UsageError as error:
            raise Misfit(f"{info.name!r} {error}") from None
        is_weight = info.kind == "parameter" or "weight" in info.name.rpartition(".")[2]
        scale = casting.scale_of(key, self._scales)
        if (scaling := scaling_of(stored)) and scaling.values and not self._may_hold_scale(target):
            scale = scaling.keys[0]
        if why := casting.refusal(recipe.dtype, info.spec.dtype, is_weight=is_weight, scale=scale):
            raise Misfit(f"{key!r} {why}")

    @cached_property
    def _layer_sizes(self) -> Counter[str]:
        """How many tensors each layer has beside its bias."""
        parts = (name.rpartition(".") for target in self.targets for name in target.own_names)
        return Counter(layer for layer, _, leaf in parts if leaf != "bias")

    def _may_hold_scale(self, target: Target) -> bool:
        """A dictionary may have renamed the scale, so any other tensor of the layer counts."""
        return self._layer_sizes[target.info.name.rpartition(".")[0]] > 1

    def _joined(self, target: Target, copy: Copy, parts: Parts) -> StoredTensor:
        """The model's shape tells along which dimension the files were cut."""
        possible = parts.shapes().values()
        fits = [
            dim
            for dim in possible
            if self.orienter.oriented(target, copy, parts.join(dim)).shape == target.spec.shape
        ]
        known = self._known_dims.get(parts)
        first, last = recipe_of(parts.tensors[0]), recipe_of(parts.tensors[-1])
        # Slices are no copies, even if the model is as small as one of them.
        if (
            fits == [None]
            and known is not None
            and not same_values(first, last, Context(reads=self.reads))
        ):
            fits = []
        if not fits and (parts not in self._known_dims or known not in possible):
            raise Misfit(
                f"{copy.key!r} is in parts of shapes {[each.shape for each in parts.tensors]}, "
                f"which do not join into the model's {target.spec.shape}. To load it with "
                "mismatched=, give its dimension in open_checkpoint's split=."
            )
        self._dims[parts] = dim = fits[0] if fits else known
        if fits and dim is not None and not parts.segments:
            parts = self._fused_as(target, copy, parts)
        return parts.join(dim)

    def _fused_as(self, target: Target, copy: Copy, parts: Parts) -> Parts:
        """A rank saves its share of each segment of a fused weight, which only a plan tells."""
        one = self.orienter.oriented(target, copy, parts.tensors[0]).shape
        for dim, segments in segments_of(target.spec).items():
            if one[dim] != target.spec.shape[dim]:
                if any(size % len(parts.tensors) for size in segments):
                    raise Misfit(
                        f"{copy.key!r} is in {len(parts.tensors)} files, among which its segments "
                        f"{segments} do not divide evenly. Slice and join it in a dictionary."
                    )
                self._fused.append(copy.key)
                return replace(parts, segments=segments)
        return parts

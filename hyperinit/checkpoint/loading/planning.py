"""Decides what becomes of each tensor, and reports every problem before any is written."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from hyperinit.checkpoint.loading.combining import same_bytes
from hyperinit.checkpoint.loading.conventions import BATCH_COUNTER
from hyperinit.checkpoint.loading.diagnosis import Mismatch, explain_lack, explain_shapes
from hyperinit.checkpoint.loading.fitting import Fitter
from hyperinit.checkpoint.loading.names import Copy, Matches
from hyperinit.checkpoint.loading.orienting import Misfit
from hyperinit.checkpoint.loading.policies import Policy
from hyperinit.checkpoint.loading.report import LoadReport
from hyperinit.core.errors import MismatchError, listing, warn
from hyperinit.core.filling.targets import Target
from hyperinit.core.layout.plans import segments_of
from hyperinit.core.recipes.base import Recipe
from hyperinit.core.recipes.kinds import Constant, unknown_in

_SHOWN = 50  # problems of one kind


@dataclass(frozen=True)
class Policies:
    missing: Policy
    mismatched: Policy
    unexpected: str


@dataclass
class LoadPlan:
    """A tensor in both ``stored`` and ``initial`` overlaps, and one in neither is left alone."""

    stored: dict[Target, Recipe] = field(default_factory=dict)  # whole, not yet cut
    initial: list[Target] = field(default_factory=list)  # A real one has its initial values.
    overlapping: set[Target] = field(default_factory=set)  # stored in another shape
    zeroed: set[Target] = field(default_factory=set)  # initial, but counters without a recipe
    # Not loaded at all, though a library's own loader would not do without it:
    missing: list[Target] = field(default_factory=list)
    # What ``defer=True`` leaves to be checked when values are read:
    ties: dict[Target, dict[str, Recipe]] = field(default_factory=dict)
    checks: dict[Target, Callable[[], None]] = field(default_factory=dict)
    report: LoadReport = field(default_factory=LoadReport)


def lacks_recipe(target: Target) -> bool:
    recipe = target.info.recipe
    return recipe is not None and unknown_in(recipe) is not None


def is_counter(target: Target) -> bool:
    """PyTorch's own loader does without it too."""
    return (target.info.role or "").endswith(f".{BATCH_COUNTER}")


def plan_load(
    targets: Sequence[Target],
    matches: Matches,
    fitter: Fitter,
    policies: Policies,
    optional: Collection[Target] = (),
) -> LoadPlan:
    """Plan with global shapes only, so that every rank comes to the same verdict."""
    if not matches.copies:
        wanted = [target for target in targets if target.info.persistent]
        cause = explain_lack(wanted, (), [*fitter.entries], fitter.entries)
        raise MismatchError(
            "No name in the checkpoint matches one in the model. The checkpoint has "
            f"{listing(fitter.entries, 4) or 'no tensors'}, and the model "
            f"{listing((target.name for target in targets), 4) or 'no tensors'}."
            + (f" {cause}" if wanted and fitter.entries else "")
        )
    planner = _Planner(fitter, policies, optional)
    for target in targets:
        try:
            planner.decide(target, matches.copies.get(target, []))
        except Misfit as misfit:
            planner.misfits.append(str(misfit))
    planner.finish(matches)
    return planner.plan


def _in_its_place(target: Target, stored: Recipe) -> Recipe:
    """A rank's part that was saved alone, as a tensor of the global shape."""
    if not target.info._is_saved_alone or stored.shape != target.local_shape:
        return stored
    region = tuple(runs[0] for runs in target.spans)
    return Constant(target.spec.shape, stored.dtype, 0).overwrite(region, stored)


class _Planner:
    def __init__(self, fitter: Fitter, policies: Policies, optional: Collection[Target]) -> None:
        self.fitter, self.policies, self.optional = fitter, policies, optional
        self.plan = LoadPlan()
        self.report = self.plan.report
        self.misfits: list[str] = []
        self.mismatches: list[Mismatch] = []
        self.lacking: list[Target] = []
        self.warn_of_differing_copies = functools.cache(fitter.warn_of_differing_copies)

    def decide(self, target: Target, copies: Sequence[Copy]) -> None:
        persistent = any(info.persistent for info in target.infos)
        if copies and (persistent or lacks_recipe(target)):
            self._found(target, copies)
        elif persistent and not is_counter(target):
            self._missing(target)
        elif lacks_recipe(target) and self.policies.missing.of(target.own_names) == "skip":
            self.report.missing += target.own_names
        else:
            self.plan.initial.append(target)
            if is_counter(target) and lacks_recipe(target):
                self.plan.zeroed.add(target)

    def _found(self, target: Target, copies: Sequence[Copy]) -> None:
        recipes = {c.key: _in_its_place(target, self.fitter.fitted(target, c)) for c in copies}
        key, recipe = max(recipes.items(), key=lambda each: each[1].dtype.itemsize)
        if recipe.shape != target.spec.shape and not self._overlaps(target, key, recipe):
            return
        if not all(same_bytes(recipe, other) for other in recipes.values()):
            self.plan.ties[target] = recipes
        if self.fitter.is_copied(key):
            self.plan.checks[target] = self.warn_of_differing_copies
        self.plan.stored[target] = recipe
        self.report.loaded += target.own_names

    def _missing(self, target: Target) -> None:
        if target not in self.optional:
            self.plan.missing.append(target)
        policy = self.policies.missing.of(target.own_names)
        if policy == "error" and target in self.optional:
            if target.has_values:
                self.plan.initial.append(target)
                return
            policy = "init"
        self.report.missing += target.own_names
        if policy == "init":
            self._initialize(target)
        elif policy == "skip" and target.deferred and target.has_values:
            self.plan.initial.append(target)
        elif policy == "error":
            self.lacking.append(target)

    def _overlaps(self, target: Target, key: str, recipe: Recipe) -> bool:
        self.report.mismatched += target.own_names
        policy, shape = self.policies.mismatched.of(target.own_names), target.spec.shape
        if policy == "init":
            self._initialize(target)
            self.plan.missing.append(target)
            return False
        if policy == "error" or len(recipe.shape) != len(shape):
            self.mismatches.append(Mismatch(target, key, recipe.shape))
            return False
        for dim, segments in segments_of(target.spec).items():
            if recipe.shape[dim] != shape[dim] and max(segments) < shape[dim]:
                raise Misfit(
                    f"{target.info.name!r} is fused from pieces of {segments} along dimension "
                    f"{dim}, and the checkpoint does not say where its {recipe.shape[dim]} are "
                    "divided. Slice and pad each piece, and join them with hyperinit.concat."
                )
        self.plan.overlapping.add(target)
        if any(stored < size for stored, size in zip(recipe.shape, shape, strict=True)):
            self._initialize(target)
        return True

    def _initialize(self, target: Target) -> None:
        self.plan.initial.append(target)
        self.report.initialized += target.own_names

    def finish(self, matches: Matches) -> None:
        self.report.unexpected = unexpected = matches.unexpected
        self.misfits += explain_shapes(self.mismatches, len(matches.copies))
        for target, recipes in self.plan.ties.items():
            try:
                self.fitter.check_ties(target, recipes)
            except Misfit as misfit:
                self.misfits.append(str(misfit))
        problems = self.misfits[:_SHOWN]
        if self.misfits[_SHOWN:]:
            problems.append(f"{len(self.misfits) - _SHOWN} more tensors do not fit.")
        if self.lacking:
            more = f" and {len(self.lacking) - _SHOWN} more" if self.lacking[_SHOWN:] else ""
            names = ", ".join(map(_described, self.lacking[:_SHOWN]))
            cause = explain_lack(self.lacking, matches.copies, unexpected, self.fitter.entries)
            problems.append(f"The checkpoint lacks {names}{more}. {cause}")
        surplus = f"The model has no tensor for the checkpoint's {listing(unexpected, _SHOWN)}."
        if unexpected and self.lacking:
            problems.append(surplus)
        elif unexpected and self.policies.unexpected == "error":
            problems.append(f"{surplus} Pass unexpected='ignore' to do without.")
        if problems:
            lines = "".join(f"\n- {problem}" for problem in problems)
            raise MismatchError(
                f"The checkpoint does not fit the model, which is unchanged:{lines}"
            )
        if unexpected and self.policies.unexpected == "warn":
            warn(
                f"The model has no tensor for the checkpoint's {listing(unexpected)}. Pass "
                "unexpected='ignore' if that is meant."
            )
        self.fitter.warn_of_assumptions()
        if not self.fitter.defer:
            self.warn_of_differing_copies()


def _described(target: Target) -> str:
    name = target.info.name
    return repr(name) if name == target.name else f"{name!r} (as {target.name!r})"

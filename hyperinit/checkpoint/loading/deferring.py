"""``load(defer=True)``: stored tensors become recipes, and checks that read values wait too."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from hyperinit.checkpoint.loading.combining import Sum, overlaid, same_values, sample_of
from hyperinit.checkpoint.loading.fitting import untied
from hyperinit.checkpoint.loading.planning import LoadPlan
from hyperinit.core.dtypes import Array
from hyperinit.core.errors import MismatchError
from hyperinit.core.filling.backend import Backend
from hyperinit.core.filling.targets import Target
from hyperinit.core.layout.boxes import Box
from hyperinit.core.recipes.base import Context, Recipe
from hyperinit.core.recipes.external import External, externals_in
from hyperinit.core.recipes.joining import cut
from hyperinit.core.recipes.kinds import Constant, cast


def set_recipes(backend: Backend, plan: LoadPlan, add: bool) -> LoadPlan:
    """Give the tensors their recipes, and return the plan for real ones that cannot wait."""
    waiting = [t for t in plan.stored if t.deferred or backend._can_defer_again(t.info)]
    waiting = [t for t in waiting if t.deferred or (not add and t not in plan.overlapping)]
    recipes = {target: _recipe(target, plan, add) for target in waiting}
    for target in plan.initial:
        if target in plan.zeroed:
            recipes[target] = Constant(target.info.spec.shape, target.spec.dtype, 0)
        elif target.info.recipe and target not in recipes and target.changes_dtype:
            recipes[target] = cast(target.info.recipe, target.spec.dtype)
    for target, recipe in recipes.items():
        backend._set_recipe(target.info, recipe)
    now = {target: stored for target, stored in plan.stored.items() if target not in recipes}
    return replace(plan, stored=now, initial=[])


def _recipe(target: Target, plan: LoadPlan, add: bool) -> Recipe:
    stored = plan.stored[target]
    if target in plan.ties:
        stored = _Tie(stored, plan.ties[target])
    elif target in plan.checks or not stored.external:
        stored = _Checked(stored, plan.checks.get(target))
    old = target.info.recipe
    spans = target.spans if old and target.local else [[range(n)] for n in target.spec.shape]
    if old is None or (target not in plan.overlapping and not add):
        return cast(cut(stored, spans), target.spec.dtype)
    old = cast(old, target.spec.dtype)
    if add:
        return Sum(old, overlaid(Constant(old.shape, stored.dtype, -0.0), stored, spans))
    return overlaid(old, cast(stored, old.dtype), spans)


class _Checked(External):
    """A stored tensor, which may be in memory, and a check to make before it is read."""

    def __init__(self, stored: Recipe, check: Callable[[], None] | None, *others: Recipe) -> None:
        super().__init__(stored.shape, stored.dtype, stored, *others)
        self._stored, self._check = stored, check

    @property
    def source(self) -> str:
        return next((each.source for each in externals_in(self._stored)), super().source)

    @property
    def order(self) -> tuple[int, ...]:
        return self._stored.order

    def needs(self, box: Box) -> Iterable[tuple[Recipe, Box]]:
        return ((recipe, box) for recipe in self.inputs)

    def prepare(self) -> None:
        if self._check:
            self._check()

    def fill(self, box: Box, out: Array, context: Context) -> None:
        self._stored.fill(box, out, context)


class _Tie(_Checked):
    """One of several stored copies. All ranks compare a sample, and each the part that it reads."""

    def __init__(self, stored: Recipe, copies: Mapping[str, Recipe]) -> None:
        super().__init__(stored, None, *copies.values())
        self._copies = copies

    def prepare(self) -> None:
        spans = sample_of(self.shape)
        self._compare([cut(copy, spans) for copy in self._copies.values()], None)

    def fill(self, box: Box, out: Array, context: Context) -> None:
        self._compare([copy.window(box) for copy in self._copies.values()], context)
        super().fill(box, out, context)

    def _compare(self, parts: Sequence[Recipe], context: Context | None) -> None:
        (first_key, first), *others = zip(self._copies, parts, strict=True)
        for key, other in others:
            if not same_values(first, other, context):
                raise MismatchError(untied(first_key, key))

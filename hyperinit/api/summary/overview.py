"""The facts of a summary: its rows and its totals. The table and the page only present them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

import numpy as np

from hyperinit.api.summary import folding, shares
from hyperinit.api.summary.words import in_words
from hyperinit.core.errors import RecipeError
from hyperinit.core.filling.targets import Target
from hyperinit.core.layout.specs import Mesh, TensorSpec
from hyperinit.core.recipes.base import Recipe, reaching
from hyperinit.core.recipes.kinds import Unknown, Unwritten
from hyperinit.core.recipes.localize import localize

Concern: TypeAlias = Literal["no recipe", "unwritten", "whole"]

_SEPARATE_RECIPES = 3  # More variants than this, as when a scale follows depth, share one row.


@dataclass(eq=False)
class Layout:
    """What all tensors of one shape, dtype and placement have in common."""

    spec: TensorSpec

    def __post_init__(self) -> None:
        self.held = shares.held_bytes(self.spec)
        self.elements = math.prod(self.spec.shape)
        self.nbytes = self.elements * self.spec.dtype.itemsize


@dataclass
class Row:
    """A tensor, or its like in many layers."""

    names: list[str]
    ties: list[str]
    kind: str
    layout: Layout
    recipe: str
    concerns: list[Concern] = field(default_factory=list)
    whole_bytes: int = 0  # the largest array that a replay holds
    count: int = 1

    @property
    def most_bytes(self) -> int:
        """On the rank that holds the most of this row."""
        return self.count * int(self.layout.held.max())


@dataclass
class Overview:
    title: str
    rows: list[Row]
    meshes: list[Mesh]
    bytes_per_rank: list[int]
    ranks: list[int]  # those that lie on a mesh


def overview_of(title: str, targets: Sequence[Target]) -> Overview:
    layouts, meshes = _layouts(targets)
    rows = [_row(target, layout) for target, layout in zip(targets, layouts, strict=True)]
    grids = {mesh: shares.rank_grid(mesh) for mesh in meshes}
    ranks = sorted({rank for grid in grids.values() for rank in grid.ravel().tolist()}) or [0]
    # An engine's mesh need not hold the process that describes it.
    totals = np.zeros(1 + max([ranks[-1], *(target.rank for target in targets)]), np.int64)
    for layout, count in Counter(layouts).items():
        totals[grids[layout.spec.mesh] if layout.spec.mesh else ...] += count * layout.held
    return Overview(title, _folded(rows), meshes, totals.tolist(), ranks)


def _layouts(targets: Sequence[Target]) -> tuple[list[Layout], list[Mesh]]:
    """Each target's layout, with one object for equal ones, and the meshes that they lie on."""
    distinct: dict[TensorSpec, int] = {}
    numbers = [distinct.setdefault(replace(t.spec, name=None), len(distinct)) for t in targets]
    rank = next((target.rank for target in targets if target.spec.mesh), 0)
    meshes = dict.fromkeys(spec.mesh for spec in distinct if spec.mesh)
    outer = {mesh: shares.enclosing_mesh(mesh, meshes, rank) for mesh in meshes}
    layouts = [Layout(shares.widened(s, outer[s.mesh]) if s.mesh else s) for s in distinct]
    return [layouts[number] for number in numbers], list(dict.fromkeys(outer.values()))


def _row(target: Target, layout: Layout) -> Row:
    name, *ties = target.names
    row = Row([name], ties, target.info.kind, layout, "real")
    if target.info.recipe is None:
        return row
    recipe = _as_filled(target, target.info.recipe)
    row.recipe = in_words(recipe)
    steps = reaching(recipe) if layout.elements else []
    whole = [each for step in steps if not step.portable for each in (step, *step.inputs)]
    row.whole_bytes = max((math.prod(s.shape) * s.dtype.itemsize for s in whole), default=0)
    if any(isinstance(step, Unknown) for step in steps):
        row.concerns.append("no recipe")
    elif any(isinstance(step, Unwritten) for step in steps):
        row.concerns.append("unwritten")
    if whole:
        row.concerns.append("whole")
    return row


def _as_filled(target: Target, recipe: Recipe) -> Recipe:
    """A recipe that was recorded with local shapes is filled with the global fans."""
    mesh = target.spec.mesh
    if not (target.local and mesh and recipe.shape == target.spec.local_shape(mesh.ranks[0])):
        return recipe
    try:
        return localize(recipe, target.spec, mesh.ranks[0])
    except RecipeError as error:
        return Unknown(recipe.shape, recipe.dtype, str(error))


def _folded(rows: list[Row]) -> list[Row]:
    def likeness(row: Row) -> Hashable:
        names = tuple(map(folding.name_pattern, row.names + row.ties))
        return names, row.kind, row.layout, folding.recipe_pattern(row.recipe), *row.concerns

    folded: list[Row] = []
    for alike in _grouped(rows, likeness):
        variants = _grouped(alike, lambda row: row.recipe)
        folded += map(_merged, variants if len(variants) <= _SEPARATE_RECIPES else [alike])
    return folded


def _grouped(rows: Iterable[Row], key: Callable[[Row], Hashable]) -> list[list[Row]]:
    groups: dict[Hashable, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return list(groups.values())


def _merged(rows: list[Row]) -> Row:
    return replace(
        rows[0],
        names=folding.fold_names(name for row in rows for name in row.names),
        ties=folding.fold_names(name for row in rows for name in row.ties),
        recipe=folding.fold_recipes(list({row.recipe for row in rows})),
        whole_bytes=max(row.whole_bytes for row in rows),
        count=len(rows),
    )

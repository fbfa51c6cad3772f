"""Tests of plans: the shards of any layout join into what one process gets."""

from __future__ import annotations

import numpy as np
import pytest

import hyperinit
from hyperinit import Mesh, Partial, Replicate, Shard, ShardPlan
from hyperinit.core.layout.specs import Placement
from hyperinit.testing import promises
from hyperinit.testing.framework import PORTABLE, TABLE, Framework, assert_same

ALL = list(range(12))

# A mesh and placements for a 12 x 12 weight, then each rank's rows and columns.
LAYOUTS: dict[str, tuple[Mesh, list[Placement], list[tuple[list[int], list[int]]]]] = {
    "rows": (Mesh(tp=2), [Shard(0)], [(ALL[:6], ALL), (ALL[6:], ALL)]),
    "columns": (Mesh(tp=2), [Shard(-1)], [(ALL, ALL[:6]), (ALL, ALL[6:])]),
    "blocks": (
        Mesh(dp=2, tp=2),
        [Shard(0), Shard(1)],
        [(rows, columns) for rows in (ALL[:6], ALL[6:]) for columns in (ALL[:6], ALL[6:])],
    ),
    "replicas": (Mesh(dp=2, tp=2), [Replicate(), Shard(0)], [(ALL[:6], ALL), (ALL[6:], ALL)] * 2),
    "rows twice": (
        Mesh(dp=2, tp=2),
        [Shard(0), Shard(0)],
        [(ALL[start : start + 3], ALL) for start in (0, 3, 6, 9)],
    ),
    "segments": (
        Mesh(tp=2),
        [Shard(0, segments=(4, 4, 4))],
        [([0, 1, 4, 5, 8, 9], ALL), ([2, 3, 6, 7, 10, 11], ALL)],
    ),
}


class ShardingTests(Framework):
    @pytest.mark.parametrize("layout", LAYOUTS)
    @promises.SHARDS
    def test_shards_join_into_the_one_process_weights(self, layout: str) -> None:
        mesh, placements, held = LAYOUTS[layout]
        whole = self._materialized(self._deferred_network((12, 12)))
        for rank, indices in enumerate(held):
            plan = ShardPlan(mesh, {"*.weight": placements}, rank)
            shards = self._materialized(self._deferred_network((12, 12)), plan=plan)
            assert_same(shards.pop("table"), TABLE)
            for name, shard in shards.items():
                assert_same(shard, whole[name][np.ix_(*indices)], f"{name} on rank {rank}")

    @pytest.mark.parametrize("layout", LAYOUTS)
    @promises.SHARDS
    def test_a_model_built_with_local_shapes_takes_global_fans(self, layout: str) -> None:
        mesh, placements, held = LAYOUTS[layout]
        whole = self._materialized(self._deferred_network((12, 12)))
        for rank, (rows, columns) in enumerate(held):
            with self._deferring():
                layers = {name: self._layer((len(rows), len(columns)), name) for name in PORTABLE}
                model = self._holding(**layers)
            plan = ShardPlan(mesh, {"*.weight": placements}, rank, local=True)
            for name, shard in self._materialized(model, plan=plan).items():
                assert_same(shard, whole[name][np.ix_(rows, columns)], f"{name} on rank {rank}")

    @pytest.mark.parametrize(("rows", "sizes"), [(10, [3, 3, 3, 1]), (6, [2, 2, 2, 0])])
    @promises.SHARDS
    def test_shards_may_be_short_or_empty(self, rows: int, sizes: list[int]) -> None:
        whole = self._materialized(self._deferred_layer((rows, 4)))["weight"]
        plans = [ShardPlan(Mesh(tp=4), {"weight": Shard(0)}, rank) for rank in range(4)]
        shards = [
            self._materialized(self._deferred_layer((rows, 4)), plan=plan)["weight"]
            for plan in plans
        ]
        assert [shard.shape for shard in shards] == [(size, 4) for size in sizes]
        assert_same(np.concatenate(shards), whole)

    @promises.SHARDS
    def test_a_rank_computes_its_own_part_only(self) -> None:
        side = 1 << 24  # The whole weight would take a petabyte.
        mesh = Mesh(rows=side // 2, columns=side // 2)
        plan = ShardPlan(mesh, {"weight": [Shard(0), Shard(1)]}, mesh.size - 1)
        shard = self._materialized(self._deferred_layer((side, side)), plan=plan)["weight"]
        assert shard.shape == (2, 2)
        assert np.unique(shard).size == 4

    @promises.SHARDS
    def test_a_shard_knows_its_global_layout(self) -> None:
        plan = ShardPlan(Mesh(tp=2), {"weight": Shard(0)}, 1)
        layer = hyperinit.materialize(self._deferred_layer(), seed=0, plan=plan)
        spec = hyperinit.spec_of(layer.weight)
        assert tuple(layer.weight.shape) == (3, 4)
        assert (spec.shape, spec.mesh, spec.placements) == ((6, 4), plan.mesh, (Shard(0),))

    @promises.SHARDS
    def test_a_tied_tensor_is_sharded_once(self) -> None:
        whole = self._materialized(self._deferred_tied_pair())["first.weight"]
        model = self._deferred_tied_pair()
        shards = self._materialized(model, plan=ShardPlan(Mesh(tp=2), {"second.*": Shard(0)}, 1))
        assert model.first.weight is model.second.weight
        assert_same(shards["first.weight"], whole[3:])

    @pytest.mark.parametrize(
        ("placement", "seed", "message"),
        [(Shard(0), None, "seed"), (Shard(2), 0, "out of range"), (Partial(), 0, "Partial")],
    )
    @promises.SAFETY
    def test_a_bad_plan_is_refused_before_anything_is_filled(
        self, placement: Placement, seed: int | None, message: str
    ) -> None:
        model = self._deferred_network()
        deferred = self._deferred_names(model)
        plan = ShardPlan(Mesh(tp=2), {"orthogonal.weight": placement}, 0)
        with pytest.raises(hyperinit.HyperinitError, match=message):
            hyperinit.materialize(model, seed=seed, plan=plan)
        assert self._deferred_names(model) == deferred

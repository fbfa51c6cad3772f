"""What goes wrong for users of other tools, in every built-in framework."""

import numpy as np
import pytest

from hyperinit import Mesh, Shard, ShardPlan, load, materialize
from tests.conformance import test_recording
from tests.conformance.test_recording import holding

f = test_recording.f


def filled(f, build, **options):
    with f.block():
        model = build()
    return materialize(model, seed=0, **options)


def shards(f, build, placement, ranks=2):
    plans = (ShardPlan(Mesh(tp=ranks), {"*": placement}, rank=rank) for rank in range(ranks))
    return [filled(f, build, plan=plan) for plan in plans]


@pytest.mark.parametrize("include_buffers", [False, True])
def test_a_rotary_buffer_is_right_after_loading_only_weights(f, include_buffers):
    with f.block(include_buffers):
        model = holding(f, w=f.parameter(f.randn((2,))))
        exponents = f.from_numpy(np.arange(0, 8, 2, dtype="float32")) / 8
        model.register_buffer("inv_freq", 1 / 10000**exponents, False)
    load(model, {"w": np.ones(2, "float32")})
    assert f.to_numpy(model.inv_freq).tolist() == pytest.approx([1, 0.1, 0.01, 0.001])


def test_a_constructor_can_read_an_included_buffer(f):
    with f.block(include_buffers=True):
        model = f.Layer()
        f.buffer(model, "rates", f.from_numpy(np.float32([0, 0.25, 0.5])))
        read = [[rate.item() for rate in model.rates], model.rates.tolist()]
    assert read == [[0, 0.25, 0.5]] * 2


def test_two_weights_with_a_truncated_normal_have_four_different_shards(f):
    def build():
        return holding(f, **{name: f.parameter(f.truncated((8, 8))) for name in "ab"})

    ranks, whole = shards(f, build, Shard(0)), filled(f, build)
    parts = [f.to_numpy(getattr(model, name)) for name in "ab" for model in ranks]
    assert len({part.tobytes() for part in parts}) == 4
    assert np.array_equal(np.vstack(parts), np.vstack([f.to_numpy(whole.a), f.to_numpy(whole.b)]))


def test_only_the_rank_with_the_padding_row_has_a_zero_row(f):
    def build():
        model = holding(f, table=f.parameter(f.randn((10, 4))))
        f.data(model.table)[7] = 0
        return model

    tables = [f.to_numpy(model.table) for model in shards(f, build, Shard(0))]
    assert [np.flatnonzero(~table.any(axis=1)).tolist() for table in tables] == [[], [2]]


def test_a_fused_weight_is_split_segment_by_segment(f):
    def build():
        return holding(f, qkv=f.parameter(f.randn((12, 2))))

    first, _ = shards(f, build, Shard(0, segments=(4, 4, 4)))
    whole = f.to_numpy(filled(f, build).qkv)
    assert np.array_equal(f.to_numpy(first.qkv), whole[[0, 1, 4, 5, 8, 9]])

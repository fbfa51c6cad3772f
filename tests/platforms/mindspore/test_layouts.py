import gc
import tracemalloc
from types import SimpleNamespace

import mindspore
import numpy as np
import pytest
from mindspore import Layout, Parameter, Tensor, nn
from mindspore.common.initializer import HeNormal, initializer
from mindspore.nn.utils import no_init_parameters

import hyperinit
from hyperinit import Mesh, Replicate, Shard, ShardPlan
from hyperinit.platforms.mindspore import init_parameters, internals
from tests.checkpoint.formats.test_mindspore import shard, write_strategy
from tests.platforms.mindspore.models import (
    assert_same,
    deferred,
    deferring,
    holding,
    layer,
    materialized,
    weights,
)

GRID = Layout((2, 3), ("dp", "tp"))


def natively_deferred(build, *args, **kwargs):
    with no_init_parameters():
        return build(*args, **kwargs)


def marked(cell, **attributes):
    for name, value in attributes.items():
        setattr(cell.weight, name, value)
    return cell


def initialized(cell, *args, **kwargs):
    return weights(init_parameters(cell, *args, **kwargs))["weight"]


@pytest.fixture(params=[deferred, natively_deferred])
def build(request):
    return request.param


@pytest.mark.parametrize(
    ("layout", "slice_of"),
    [
        (GRID("dp", "tp"), lambda w, r: np.hsplit(np.vsplit(w, 2)[r // 3], 3)[r % 3]),
        (GRID("None", "dp"), lambda w, r: np.hsplit(w, 2)[r // 3]),
        (GRID(("dp", "tp"), "None"), lambda w, r: np.vsplit(w, 6)[r]),
        (GRID(("tp", "dp"), "None"), lambda w, r: np.vsplit(w, 6)[r % 3 * 2 + r // 3]),
        (GRID("None", "None"), lambda w, r: w),
        (
            Layout((6,), ("tp",), [5, 4, 3, 2, 1, 0])("tp", "None"),
            lambda w, r: w[::-1][r * 2 :][1::-1],
        ),
        (
            Layout((6, 2), ("tp", "interleaved_parallel"))(("tp", "interleaved_parallel"), "None"),
            lambda w, r: np.vsplit(w, 6)[r],
        ),
        (
            SimpleNamespace(mesh_shape=(2, 3), tensor_map=(0, -1)),
            lambda w, r: np.vsplit(w, 3)[r % 3],
        ),
    ],
)
def test_each_rank_gets_its_slice(build, layout, slice_of, monkeypatch):
    whole = materialized(deferred(layer, "he_normal", (12, 6)))["weight"]
    for rank in range(6):
        monkeypatch.setenv("RANK_ID", str(rank))
        cell = marked(build(layer, "he_normal", (12, 6)), layout=layout)
        before = hyperinit.spec_of(cell.weight)
        assert_same(initialized(cell, seed=0), slice_of(whole, rank))
        assert hyperinit.spec_of(cell.weight) == before
        assert before.shape == (12, 6)
        assert_same(initialized(cell, seed=1), slice_of(whole, rank))


def test_a_layout_covers_one_pipeline_stage(monkeypatch):
    def stage(rank):
        monkeypatch.setenv("RANK_ID", str(rank))
        cell = marked(deferred(layer), layout=Layout((2, 2), ("dp", "tp"))("dp", "tp"))
        return initialized(cell, stage_index=1), hyperinit.spec_of(cell.weight).mesh

    (values, mesh), (expected, _) = stage(5), stage(1)
    assert_same(values, expected)
    assert list(mesh.ranks) == [4, 5, 6, 7]


@pytest.mark.parametrize("strategy", [((1, 1), (2, 1)), (GRID("None", "None"), GRID("dp", "None"))])
def test_a_weight_that_only_an_operator_splits_draws_a_warning(strategy):
    bare, laid_out, data_parallel = (deferred(nn.Dense, 4, 6) for _ in range(3))
    for dense in (bare, laid_out):
        dense.matmul.shard(strategy)
    with pytest.warns(hyperinit.HyperinitWarning, match="Dense's operator MatMul.*layout"):
        init_parameters(bare)
    assert initialized(marked(laid_out, layout=GRID("dp", "None"))).shape == (3, 4)
    data_parallel.matmul.shard(((2, 1), (1, 1)))
    assert initialized(data_parallel).shape == (6, 4)


def test_a_layout_reads_as_a_spec():
    spec = hyperinit.spec_of(marked(layer(), layout=GRID("tp", "None")).weight)
    assert spec == hyperinit.TensorSpec(
        (6, 4), "float32", Mesh(dp=2, tp=3), [Replicate(), Shard(0)]
    )


def test_uneven_slices_follow_chunk_and_a_plan_can_name_the_rank():
    whole, layout = materialized(deferred(layer))["weight"], Layout((4,), ("tp",))("tp", "None")
    plans = [ShardPlan(Mesh(tp=4), {}, rank) for rank in range(4)]
    shards = [initialized(marked(deferred(layer), layout=layout), seed=0, plan=p) for p in plans]
    assert [len(shard) for shard in shards] == [2, 2, 2, 0]
    assert_same(np.concatenate(shards), whole)


def test_a_slice_is_loaded_before_and_after_it_is_real(monkeypatch):
    monkeypatch.setenv("RANK_ID", "4")
    cell = marked(deferred(layer), layout=GRID("tp", "None"))
    for start in (0, 100):
        stored = np.arange(start, start + 24, dtype=np.float32).reshape(6, 4)
        hyperinit.load(cell, {"weight": stored})
        assert_same(weights(cell)["weight"], stored[2:4])


def test_rank_folders_load_into_another_layout(tmp_path, monkeypatch):
    whole = np.arange(128, dtype=np.float32).reshape(16, 8)
    strategy = write_strategy(tmp_path / "saved" / "layout.ckpt", {"weight": ([4], [-1, 0], 0, 0)})
    folder = shard({"weight": whole}, strategy, tmp_path)
    for rank, rows in enumerate(np.split(whole, 2)):
        monkeypatch.setenv("RANK_ID", str(rank))
        cell = marked(deferred(layer, shape=(16, 8)), layout=Layout((2,), ("tp",))("tp", "None"))
        assert hyperinit.summary(cell).bytes_per_rank == [rows.nbytes] * 2
        assert hyperinit.load(cell, folder).bytes_read == rows.nbytes
        assert_same(weights(cell)["weight"], rows)


@pytest.mark.parametrize(
    "layout",
    [
        Layout((2,), ("tp",)),
        "tp",
        GRID("tp"),
        SimpleNamespace(mesh_shape=(2,), tensor_map=(0, 0)),
        SimpleNamespace(mesh_shape=(2,), tensor_map=(1, -1)),
    ],
)
def test_a_layout_that_does_not_fit_is_refused(layout):
    with pytest.raises(hyperinit.HyperinitError, match="Parameter 'weight'"):
        init_parameters(marked(deferred(layer), layout=layout))


def test_no_full_size_array_is_made_or_kept(build):
    cell = marked(build(layer, shape=(512, 512)), layout=Layout((4,), ("tp",))("tp", "None"))
    init_parameters(deferred(layer))
    tracemalloc.start()
    try:
        init_parameters(cell)
        gc.collect()
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert cell.weight.nbytes == 262_144
    assert 262_144 <= held <= peak < 2 * 262_144
    assert cell.weight.init_mode is None


def test_blocks_join_into_one_draw_with_the_fans_of_a_block(build):
    fan_out = HeNormal(mode="fan_out")
    cells = [marked(build(layer, fan_out), hsdp_init_index=index) for index in range(4)]
    with pytest.warns(hyperinit.HyperinitWarning, match="its own shape"):
        blocks = [initialized(cell, seed=0) for cell in cells]
    whole = materialized(deferred(layer, fan_out, (24, 4)))["weight"]
    assert_same(np.concatenate(blocks), whole * 2)
    assert_same(blocks[0], materialized(deferred(layer, fan_out))["weight"])


def test_a_block_index_wins_over_a_layout_and_keeps_every_write():
    def block(index):
        with deferring():
            cell = layer("orthogonal", (4, 4))
            cell.weight.set_data(cell.weight.T * 2)
            cell.weight[3] = 0
        return initialized(marked(cell, hsdp_init_index=index, layout=GRID("dp", "None")))

    with pytest.warns(hyperinit.HyperinitWarning, match="its own shape"):
        first, second = block(0), block(1000)
    assert (first[:3] != second[:3]).all()
    for each in (first, second):
        np.testing.assert_allclose(each @ each.T, np.diag([4, 4, 4, 0]), atol=1e-5)


@pytest.mark.parametrize(
    "use", [hyperinit.summary, lambda cell: hyperinit.load(cell, {"weight": np.ones((12, 4), "f")})]
)
def test_a_block_needs_its_count_wherever_the_whole_shape_matters(build, use):
    with pytest.warns(hyperinit.HyperinitWarning, match="hsdp_effective_shard_size"):
        use(marked(build(layer), hsdp_init_index=1))
    use(marked(build(layer), hsdp_init_index=1, hsdp_effective_shard_size=2))


@pytest.mark.parametrize("index", [-1, 0.5])
def test_a_bad_block_index_is_refused(index):
    with pytest.raises(hyperinit.HyperinitError, match="hsdp_init_index"):
        init_parameters(marked(deferred(layer), hsdp_init_index=index))


def test_no_two_pairs_of_stage_and_slice_or_layers_share_values(build):
    seen = []
    for stage in range(3):
        for index in range(3):
            model = build(lambda: holding(a=layer(), b=layer()))
            marked(model.a, hsdp_init_index=index), marked(model.b, hsdp_init_index=index)
            seen += weights(init_parameters(model, stage)).values()
    assert np.unique(seen).size == np.size(seen)


def test_the_seed_is_mindspores_or_else_zero(build, monkeypatch):
    monkeypatch.setattr(internals._seeds, "_GLOBAL_SEED", None)
    assert_same(initialized(build(layer)), materialized(deferred(layer), seed=0)["weight"])
    mindspore.set_seed(7)
    state = np.random.get_state()[1].copy()
    assert_same(initialized(build(layer)), materialized(deferred(layer), seed=7)["weight"])
    assert_same(np.random.get_state()[1], state)


@pytest.mark.parametrize(
    "args",
    [(None,), ([],), (Parameter(1.0),), (nn.Cell(), "0"), (nn.Cell(), 1.0), (nn.Cell(), True)],
)
def test_bad_arguments_are_value_errors(args):
    with pytest.raises(ValueError, match="must be"):
        init_parameters(*args)


def test_parameters_without_a_pending_initialiser_are_skipped():
    cell = natively_deferred(layer)
    cell.ready = Parameter(Tensor([1.0, 2.0]))
    cell.ready.layout, cell.ready.hsdp_init_index = Layout((2,), ("tp",))("tp"), 1
    with mindspore.DeviceCtx("meta"):
        cell.lost = Parameter(Tensor([1.0]))
    assert init_parameters(cell) is cell
    assert cell.ready.tolist() == [1, 2]
    assert cell.lost.is_meta
    assert not cell.weight.has_init
    with pytest.raises(hyperinit.HyperinitError, match=r"'lost'.*meta device"):
        hyperinit.materialize(cell, seed=0)


def test_mindspores_own_ways_to_defer_give_our_values():
    def build():
        model = holding(dense=nn.Dense(4, 3), norm=nn.BatchNorm1d(3), table=nn.Embedding(5, 4))
        model.dense.weight.set_data(initializer("xavier_uniform", (3, 4)))
        return model

    expected = materialized(deferred(build))
    assert_same(materialized(natively_deferred(build)), expected)
    with mindspore.DeviceCtx("meta"):
        model = build()
    assert_same(materialized(model), expected)

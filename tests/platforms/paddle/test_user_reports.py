"""What goes wrong for users of other tools, in Paddle."""

import threading

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.incubate.nn import FusedLinear
from paddle.nn import initializer as init

import hyperinit
from hyperinit import HyperinitError, Mesh, Shard, ShardPlan
from tests.platforms.paddle.models import built, deferred, holding, values


def shards(build, rules, ranks):
    return [built(build, plan=ShardPlan(Mesh(tp=ranks), rules, rank=r)) for r in range(ranks)]


def saved(model, folder):
    paddle.save(model.state_dict(), path := str(folder / "model.pdparams"))
    return path


def test_tied_embeddings_are_one_object_throughout(tmp_path):
    def build():
        model = holding(first=nn.Embedding(6, 4), second=nn.Embedding(6, 4))
        model.second.weight = model.first.weight
        assert model.second.weight is model.first.weight
        return model

    model, loaded = built(build), deferred(build)
    hyperinit.load(loaded, saved(model, tmp_path))
    assert model.first.weight is model.second.weight
    assert loaded.first.weight is loaded.second.weight
    assert loaded.second.weight.tolist() == model.first.weight.tolist()


def test_attributes_and_subclasses_of_parameters_survive():
    class Special(nn.Parameter):
        pass

    def build():
        model = holding(
            tagged=paddle.create_parameter([2], "float32"), special=Special(paddle.ones([2]))
        )
        model.tagged.tag = "x"
        return model

    model = deferred(build)
    for is_real in (False, True):
        assert (model.tagged.tag, type(model.special)) == ("x", Special)
        assert model.special._is_initialized() == is_real
        hyperinit.materialize(model, seed=0)
    assert model.special.tolist() == [1, 1]


@pytest.mark.parametrize("include_buffers", [False, True])
def test_a_rotary_buffer_is_right_after_loading_only_weights(include_buffers, tmp_path):
    def build():
        layer = nn.Linear(8, 4)
        frequencies = 1 / 10000 ** (paddle.arange(0, 8, 2, dtype="float32") / 8)
        layer.register_buffer("inv_freq", frequencies, persistable=False)
        return layer

    model = deferred(build, include_buffers)
    assert model.inv_freq._is_initialized() != include_buffers
    hyperinit.load(model, saved(build(), tmp_path))
    assert model.inv_freq.tolist() == pytest.approx([1, 0.1, 0.01, 0.001])


def test_a_constructor_can_read_values():
    with hyperinit.init_empty_weights(True, backend="paddle"):
        layer = nn.Linear(2, 2)
        layer.rates = paddle.linspace(0, 0.3, 4)
        read = [[rate.item() for rate in layer.rates], layer.rates.tolist()]
    assert read == [pytest.approx([0, 0.1, 0.2, 0.3])] * 2
    assert not layer.weight._is_initialized()


def test_threads_that_overlap_leave_paddle_as_it_was():
    entered, may_leave, layers = threading.Event(), threading.Event(), []

    def second():
        layers.append(nn.Linear(2, 2))
        with hyperinit.init_empty_weights(backend="paddle"):
            entered.set()
            may_leave.wait(60)
            layers.append(nn.Linear(2, 2))

    thread = threading.Thread(target=second)
    with hyperinit.init_empty_weights(backend="paddle"):
        thread.start()
        entered.wait(60)
    layers.append(nn.Linear(2, 2))
    may_leave.set()
    thread.join()
    layers.append(nn.Linear(2, 2))
    assert [layer.weight._is_initialized() for layer in layers] == [True, True, False, True]


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_shards_join_into_the_reference(ranks, dim):
    def build():
        return nn.Linear(12, 10)

    parts = [values(each.weight) for each in shards(build, {"weight": Shard(dim)}, ranks)]
    np.testing.assert_array_equal(np.concatenate(parts, dim), values(built(build).weight))


def test_two_layers_with_a_truncated_normal_have_four_different_shards():
    def build():
        return nn.Sequential(*(nn.Linear(8, 8, init.TruncatedNormal()) for _ in range(2)))

    ranks = shards(build, {"*.weight": Shard(0)}, 2)
    parts = [values(model[layer].weight) for layer in (0, 1) for model in ranks]
    assert len({part.tobytes() for part in parts}) == 4
    np.testing.assert_array_equal(
        np.vstack(parts), np.vstack([values(x.weight) for x in built(build)])
    )


def test_only_the_rank_with_the_padding_row_has_a_zero_row():
    ranks = shards(lambda: nn.Embedding(10, 4, padding_idx=7), {"weight": Shard(0)}, 2)
    assert [np.flatnonzero(~values(r.weight).any(axis=1)).tolist() for r in ranks] == [[], [2]]


@pytest.mark.parametrize(("rows", "expected"), [(10, [3, 3, 3, 1]), (6, [2, 2, 2, 0])])
def test_uneven_shards_follow_chunk(rows, expected):
    ranks = shards(lambda: nn.Embedding(rows, 4), {"weight": Shard(0)}, 4)
    assert [values(each.weight).shape for each in ranks] == [(size, 4) for size in expected]


def test_a_parameter_that_the_file_lacks_is_named_or_initialised(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 5, bias_attr=False))

    path, model = saved(nn.Sequential(nn.Linear(3, 2)), tmp_path), deferred(build)
    with pytest.raises(HyperinitError, match=r"'1\.weight'"):
        hyperinit.load(model, path)
    hyperinit.load(model, path, missing="init", seed=0)
    assert model[1].weight.tolist() == built(build)[1].weight.tolist()


def test_a_fused_weight_is_split_segment_by_segment():
    def build():
        return nn.Embedding(12, 2)

    first, _ = shards(build, {"weight": Shard(0, segments=(4, 4, 4))}, 2)
    assert first.weight.tolist() == values(built(build).weight)[[0, 1, 4, 5, 8, 9]].tolist()


def test_kaiming_takes_the_bound_of_the_whole_shape():
    def build():
        return nn.Linear(8, 2, init.KaimingUniform())

    joined = np.vstack([values(each.weight) for each in shards(build, {"weight": Shard(0)}, 4)])
    np.testing.assert_array_equal(joined, values(built(build).weight))
    assert 0.5 * (6 / 8) ** 0.5 < abs(joined).max() <= (6 / 8) ** 0.5


def test_a_prelu_slope_from_pytorch_arrives():
    layer = deferred(nn.PReLU)
    hyperinit.load(layer, {"weight": np.float32([0.1])}, saved_by="torch")
    assert layer(paddle.to_tensor([-1.0])).item() == pytest.approx(-0.1)


@pytest.mark.parametrize("transpose_weight", [False, True])
def test_a_square_weight_from_pytorch_fits_a_fused_linear_layer(transpose_weight):
    stored = np.arange(16, dtype="float32").reshape(4, 4)
    layer = deferred(lambda: FusedLinear(4, 4, bias_attr=False, transpose_weight=transpose_weight))
    hyperinit.load(layer, {"weight": stored}, saved_by="torch")
    np.testing.assert_array_equal(values(layer.weight), stored if transpose_weight else stored.T)

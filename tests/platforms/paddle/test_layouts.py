"""Paddle's layouts as one process sees them, playing rank 0. Real ranks: test_distributed.py."""

import copy

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn

import hyperinit
from hyperinit import HyperinitError, Mesh, Partial, Replicate, Shard, TensorSpec
from tests.platforms.paddle.models import built, deferred, holding, infos, values


def pair():
    return dist.ProcessMesh([0, 1], ["tp"])


def by_rows(layer, placement=None):
    layer.weight = dist.shard_tensor(layer.weight, pair(), [placement or dist.Shard(0)])
    return layer


def local(tensor):
    return values(tensor._local_value())


def test_spec_of_reads_the_mesh_and_the_placements():
    mesh = dist.ProcessMesh([[2, 0], [1, 3]], ["dp", "tp"])
    tensor = dist.shard_tensor(paddle.ones([4, 6]), mesh, [dist.Replicate(), dist.Shard(1)])
    ours = Mesh.from_ranks([[2, 0], [1, 3]], ["dp", "tp"])
    assert hyperinit.spec_of(tensor) == TensorSpec((4, 6), "float32", ours, [Replicate(), Shard(1)])
    assert hyperinit.spec_of(paddle.ones([2], "bfloat16")) == TensorSpec((2,), "bfloat16")


def test_a_partial_tensor_is_described_but_not_filled():
    model = deferred(
        lambda: holding(sum=dist.shard_tensor(paddle.randn([4]), pair(), [dist.Partial()]))
    )
    assert hyperinit.spec_of(model.sum).placements == (Partial(),)
    with pytest.raises(HyperinitError, match="'sum' is Partial"):
        hyperinit.materialize(model, seed=0)


def test_a_dimension_that_would_crash_paddle_is_refused_in_a_block():
    with pytest.raises(HyperinitError, match="Count dimensions from 0"):
        deferred(lambda: by_rows(nn.Linear(4, 4), dist.Shard(-1)))


def test_resharding_would_crash_paddle_and_is_refused():
    layer = by_rows(deferred(lambda: nn.Linear(4, 4)))
    with pytest.raises(HyperinitError, match="cannot reshard"):
        dist.reshard(layer.weight, pair(), [dist.Shard(1)])
    with pytest.raises(HyperinitError, match="cannot reshard"):
        deferred(lambda: dist.reshard(layer.weight, pair(), [dist.Shard(1)]))
    with pytest.raises(HyperinitError, match="cannot reshard"):
        deferred(lambda: dist.reshard(by_rows(nn.Linear(4, 4)).weight, pair(), [dist.Shard(1)]))


def test_a_shard_made_after_the_block_is_guarded_too():
    layer = by_rows(deferred(lambda: nn.Linear(4, 4)))
    assert "Not initialized" in repr(layer.weight)
    with pytest.raises(HyperinitError, match="is deferred"):
        layer.weight.numpy()


def test_a_sharded_weight_needs_a_seed():
    with pytest.raises(HyperinitError, match="same seed"):
        hyperinit.materialize(by_rows(deferred(lambda: nn.Linear(4, 4))))


def test_a_later_block_writes_to_a_sharded_weight_with_global_fans_and_indices():
    def initialize(layer):
        nn.initializer.KaimingNormal()(layer.weight)
        layer.weight.data[1:6, 1] = 0
        return layer

    layer = by_rows(deferred(lambda: nn.Linear(8, 4)))
    hyperinit.materialize(deferred(lambda: initialize(layer)), seed=0)
    expected = values(built(lambda: initialize(nn.Linear(8, 4))).weight)
    np.testing.assert_array_equal(local(layer.weight), expected[:4])


def test_weights_that_shard_layer_unties_start_equal():
    def build():
        model = nn.Sequential(nn.Embedding(6, 4), nn.Embedding(6, 4))
        model[1].weight = model[0].weight
        return model

    model = hyperinit.materialize(dist.shard_layer(deferred(build), pair()), seed=0)
    assert model[0].weight is not model[1].weight
    for layer in model:
        np.testing.assert_array_equal(local(layer.weight), values(built(build)[0].weight))


@pytest.mark.parametrize("include_buffers", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_buffers_keep_their_recipes_through_shard_layer(inside, include_buffers):
    def build():
        layer = nn.BatchNorm1D(4)
        layer.noise, layer.table = paddle.randn([4]), paddle.arange(4)
        return dist.shard_layer(layer, pair()) if inside else layer

    model = dist.shard_layer(deferred(build, include_buffers), pair())
    model = hyperinit.materialize(copy.deepcopy(model), seed=0)
    noise = built(lambda: holding(noise=paddle.randn([4]))).noise
    assert local(model.noise).tolist() == noise.tolist()
    assert (local(model.table).tolist(), local(model._variance).tolist()) == ([0, 1, 2, 3], [1] * 4)


def test_a_pipeline_stage_keeps_the_draw_of_a_holder_that_it_deleted():
    def build():
        model = holding(embedding=nn.Embedding(6, 4), head=nn.Embedding(6, 4))
        model.head.weight = model.embedding.weight
        return model

    stage = deferred(build)
    del stage.embedding
    by_rows(stage.head)
    hyperinit.materialize(stage, seed=0)
    np.testing.assert_array_equal(local(stage.head.weight), values(built(build).head.weight)[:3])


def test_roles_follow_from_the_layers_type():
    model = holding(
        linear=nn.utils.weight_norm(nn.Linear(2, 2, bias_attr=False)),
        like_torch=paddle.compat.nn.Linear(2, 2, bias=False),
        batch=nn.BatchNorm2D(2, bias_attr=False),
        instance=nn.InstanceNorm1D(2),
    )
    assert {
        name: (info.role, info.kind) for name, info in infos(model).items() if info.persistent
    } == {
        "linear.weight_v": ("linear.weight", "parameter"),
        "linear.weight_g": (None, "parameter"),
        "like_torch.weight": (None, "parameter"),
        "batch.weight": ("batch_norm.weight", "parameter"),
        "batch._mean": ("batch_norm.running_mean", "buffer"),
        "batch._variance": ("batch_norm.running_var", "buffer"),
        "instance.scale": ("instance_norm.weight", "parameter"),
        "instance.bias": ("instance_norm.bias", "parameter"),
    }

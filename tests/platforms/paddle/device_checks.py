"""The tests that test_devices.py runs with "npu:0" as Paddle's default device."""

import ml_dtypes
import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn

import hyperinit
from tests.platforms.paddle.models import assert_same_weights, built, deferred, holding, values

NPU, CPU = "Place(npu:0)", "Place(cpu)"


def network():
    return nn.Sequential(
        nn.Embedding(10, 4, padding_idx=7),
        nn.Linear(4, 4, nn.initializer.Orthogonal()),
        nn.utils.weight_norm(nn.Linear(4, 6)),
        nn.LayerNorm(6),
        holding(order=paddle.randperm(6), mask=paddle.bernoulli(paddle.full([6], 0.5))),
    )


def places(model):
    return {str(each.place) for each in (*model.parameters(), *model.buffers())}


@pytest.mark.parametrize(
    ("device", "place"), [(None, NPU), ("npu", NPU), ("npu:0", NPU), ("cpu", CPU)]
)
def test_weights_go_where_they_are_asked_to_with_the_cpus_bits(device, place):
    model = built(network, device=device)
    paddle.set_device("cpu")
    try:
        assert_same_weights(model, reference := built(network))
        assert np.array_equal(values(model[4].order), values(reference[4].order))
    finally:
        paddle.set_device("npu")
    assert places(model) == {place}


@pytest.mark.parametrize(("default", "asked", "place"), [("npu", "cpu", CPU), ("cpu", "npu", NPU)])
def test_a_distributed_tensor_goes_there_too(default, asked, place):
    layer = deferred(lambda: nn.Linear(4, 4))
    layer.weight = dist.shard_tensor(layer.weight, dist.ProcessMesh([0, 1], ["x"]), [dist.Shard(0)])
    paddle.set_device(default)
    try:
        hyperinit.materialize(layer, seed=0, device=asked)
    finally:
        paddle.set_device("npu")
    assert str(layer.weight._local_value().place) == place


def test_what_a_block_leaves_real_lies_where_it_does_plainly():
    def build():
        layer = nn.BatchNorm1D(2)
        layer.small, layer.large = paddle.ones([2]), paddle.ones([300, 300]) * 2
        layer.like = paddle.ones_like(layer.weight)
        layer.beside = paddle.to_tensor([1.0], place=layer.weight.place)
        layer.on_cpu = paddle.ones([300, 300]).cpu()
        layer.flat = layer.large.reshape([-1])
        return layer

    model, plain = deferred(build), build()
    for name in ("_mean", "small", "large", "like", "beside", "on_cpu", "flat"):
        ours, theirs = getattr(model, name), getattr(plain, name)
        assert str(ours.place) == str(theirs.place), name
        np.testing.assert_array_equal(values(ours), values(theirs))


@pytest.mark.parametrize(("device", "place"), [("npu:0", NPU), ("cpu", CPU)])
def test_a_block_for_a_real_device(device, place):
    with hyperinit.init_on_device(device, include_buffers=True):
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1D(2), holding(x=paddle.ones([2])))
    assert places(model) == {place}


def test_a_checkpoint_loads_into_a_deferred_and_a_real_model(tmp_path):
    saved, model = built(network, seed=1), deferred(network)
    paddle.save(saved.state_dict(), path := str(tmp_path / "model.pdparams"))
    for each in (model, built(network)):
        hyperinit.load(each, path, seed=0)
        assert_same_weights(each, saved)
        assert places(each) == {NPU}


def test_a_filled_model_trains():
    model = built(lambda: nn.Linear(3, 2))
    model(paddle.ones([1, 3])).sum().backward()
    paddle.optimizer.SGD(1.0, model.parameters()).step()
    assert model.bias.tolist() == [-1, -1]


def test_bfloat16_operators_that_only_accelerators_have():
    def build():
        layer = nn.utils.weight_norm(nn.Linear(4, 6).to(dtype="bfloat16"))
        layer.mask = paddle.triu(paddle.ones([300, 300], "bfloat16"))
        layer.lower = paddle.ones([300, 300], "bfloat16").tril_()
        return layer

    def floats(tensor):
        assert (tensor.dtype, str(tensor.place)) == (paddle.bfloat16, NPU)
        return values(tensor).view(ml_dtypes.bfloat16).astype("float32")

    layer = built(build)
    np.testing.assert_array_equal(floats(layer.mask), np.triu(np.ones((300, 300))))
    np.testing.assert_array_equal(floats(layer.lower), floats(layer.mask).T)
    norms = np.linalg.norm(floats(layer.weight_v), axis=1)
    np.testing.assert_allclose(floats(layer.weight_g), norms, rtol=2**-6)


def test_a_model_that_is_moved_in_a_block_is_filled_there():
    paddle.set_device("cpu")
    try:
        model = deferred(lambda: holding(moved=nn.Linear(2, 2).to("npu:0"), left=nn.Linear(2, 2)))
        hyperinit.materialize(model, seed=0)
    finally:
        paddle.set_device("npu")
    assert (places(model.moved), places(model.left)) == ({NPU}, {CPU})

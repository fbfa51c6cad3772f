"""Paddle's layers in a block, and what a deferred model can do after it."""

import copy
import gc
import pickle
import subprocess
import sys
import threading
import weakref

import numpy as np
import paddle
import pytest
from paddle import nn

import hyperinit
from hyperinit import HyperinitError
from tests.platforms.paddle.models import (
    assert_same_weights,
    built,
    deferred,
    holding,
    infos,
    recipes,
    values,
)


def network():
    return nn.Sequential(nn.Embedding(10, 4, padding_idx=7), nn.Linear(4, 6), nn.BatchNorm1D(6))


LAYERS = {
    "SimpleRNN": lambda: nn.SimpleRNN(4, 6),
    "LSTM": lambda: nn.LSTM(4, 6, num_layers=2, direction="bidirect"),
    "GRU": lambda: nn.GRU(4, 6),
    "weight_norm": lambda: nn.utils.weight_norm(nn.Linear(4, 6)),
    "spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 6)),
    "encoder": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.0), 2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_computes_and_trains_like_a_plain_one_with_its_weights(name):
    model = deferred(LAYERS[name])
    assert not any(parameter._is_initialized() for parameter in model.parameters())
    hyperinit.materialize(model, seed=0)
    plain = LAYERS[name]()
    assert plain.set_state_dict(model.state_dict()) == ([], [])
    inputs = paddle.linspace(-1, 1, 24).reshape([2, 3, 4])
    for each in (model, plain):
        output = each(inputs)
        (output[0] if isinstance(output, tuple) else output).sin().sum().backward()
        paddle.optimizer.SGD(0.1, each.parameters()).step()
    assert_same_weights(model, plain)
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_weight_norm_starts_from_the_weight_of_the_bare_layer():
    normed, bare = (
        built(LAYERS["weight_norm"]),
        built(lambda: nn.Linear(4, 6), rename={"weight": "weight_v"}),
    )
    np.testing.assert_array_equal(values(normed.weight_v), values(bare.weight))
    np.testing.assert_allclose(
        values(normed.weight_g), np.linalg.norm(values(bare.weight), axis=1), 1e-6
    )
    np.testing.assert_allclose(values(normed.weight), values(bare.weight), 1e-5)


def test_a_recurrent_layer_gets_no_second_copy_of_its_weights():
    assert {info.kind for info in infos(deferred(LAYERS["LSTM"])).values()} == {"parameter"}


def test_running_statistics_stay_real_when_copied_or_reset():
    def build():
        layer = copy.deepcopy(nn.BatchNorm1D(2))
        nn.initializer.Constant(3).forward(layer._mean, block=None)
        return layer

    layer = deferred(build)
    assert set(recipes(layer)) == {"weight", "bias"}
    assert (layer._mean.tolist(), layer._variance.tolist()) == ([3, 3], [1, 1])


def test_a_copy_of_a_real_layer_is_deferred_with_its_values():
    real = nn.Linear(3, 2)
    twin = deferred(lambda: copy.deepcopy(real))
    assert set(recipes(twin)) == {"weight", "bias"}
    assert_same_weights(hyperinit.materialize(twin), real)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int32"])
def test_casting_weights_without_randomness_rounds_as_paddle_does(dtype):
    def build():
        table = nn.initializer.Assign(np.linspace(-7, 7, 600).reshape(30, 20))
        return nn.Linear(30, 20, table, nn.initializer.Constant(0.3))

    cast = hyperinit.materialize(deferred(build).to(dtype=dtype))
    assert_same_weights(cast, build().to(dtype=dtype))


def test_a_model_built_under_lazy_guard_gets_the_same_weights():
    with paddle.LazyGuard():
        lazy = network()
    hyperinit.summary(lazy)
    assert not lazy[1].weight._is_initialized()
    assert_same_weights(hyperinit.materialize(lazy, seed=0), built(network))
    assert not values(lazy[0].weight)[7].any()


def test_copies_made_under_lazy_guard_start_equal_as_plain_ones_do():
    with paddle.LazyGuard():
        first = nn.Linear(3, 2)
        model = nn.Sequential(first, copy.deepcopy(first), nn.Linear(3, 2))
    weights = [layer.weight.tolist() for layer in hyperinit.materialize(model, seed=0)]
    assert weights[0] == weights[1] != weights[2]


def test_lazy_guard_inside_a_block_changes_nothing():
    def build():
        with paddle.LazyGuard():
            model = network()
        model[1].weight.initialize()
        return model

    assert_same_weights(built(build), built(network))


def test_a_block_records_writes_to_a_model_from_lazy_guard():
    with paddle.LazyGuard():
        lazy = nn.Linear(3, 2)
    deferred(lambda: lazy.weight.scale_(2))
    expected = values(built(lambda: nn.Linear(3, 2)).weight) * 2
    np.testing.assert_array_equal(values(hyperinit.materialize(lazy, seed=0).weight), expected)


def test_a_parameter_with_no_initialiser_is_named():
    model = holding(bare=paddle.base.framework.EagerParamBase([2, 2], "float32"))
    with pytest.raises(HyperinitError, match="'bare' has neither values nor an initialiser"):
        hyperinit.materialize(model)


CASTS = {
    "to": lambda model: model.to(dtype="float16"),
    "in a wrapper": lambda model: nn.Sequential(model).to(dtype="float16"),
    "in a block": lambda model: deferred(lambda: model.to(dtype=paddle.float16)),
    "data": lambda model: [setattr(p, "data", p.data.to("float16")) for p in model.parameters()],
    "twice": lambda model: model.to(dtype="float64").to(dtype="float16"),
}


@pytest.mark.parametrize("name", CASTS)
def test_casting_keeps_the_recipes(name):
    model = deferred(network)
    CASTS[name](model)
    assert (model[1].weight.dtype, model[1].weight._is_initialized()) == (paddle.float16, False)
    assert_same_weights(hyperinit.materialize(model, seed=0), built(network).to(dtype="float16"))


def test_a_bfloat16_weight_is_the_float32_one_rounded():
    import ml_dtypes

    expected = values(built(network)[1].weight).astype(ml_dtypes.bfloat16).view("uint16")
    cast = hyperinit.materialize(deferred(network).to(dtype="bfloat16"), seed=0)
    for model in (cast, built(network, dtype=paddle.bfloat16)):
        assert model[1].weight.dtype == paddle.bfloat16
        np.testing.assert_array_equal(values(model[1].weight), expected)


def test_a_deep_copy_is_independent_and_keeps_ties_and_trainability():
    def build():
        model = network()
        model.again = model[1].weight
        model[1].bias.stop_gradient, model[1].bias.tag = True, ["x"]
        return model

    model = deferred(build)
    twin = copy.deepcopy(model)
    deferred(lambda: model[1].weight.zero_())
    hyperinit.materialize(twin, seed=0)
    assert twin.again is twin[1].weight
    assert (twin[1].bias.stop_gradient, twin[1].bias.tag) == (True, ["x"])
    assert_same_weights(twin, built(build))
    assert not values(hyperinit.materialize(model, seed=0).again).any()


def test_wrappers_add_nothing_to_names():
    with pytest.warns(UserWarning, match="single-card"):
        wrapped = paddle.DataParallel(deferred(network))
    assert_same_weights(hyperinit.materialize(wrapped, seed=0)._layers, built(network))


MISUSES = {
    "numpy": lambda model, _: model.weight.numpy(),
    "array": lambda model, _: np.asarray(model.weight),
    "detached": lambda model, _: np.asarray(model.weight.detach()),
    "chained": lambda model, _: model.weight.detach().cast("float64").numpy(),
    "data": lambda model, _: model.weight.data.item(0),
    "move data": lambda model, _: model.weight.data.to("cpu"),
    "tolist": lambda model, _: model.weight.tolist(),
    "item": lambda model, _: model.weight.item(0),
    "pickle": lambda model, _: pickle.dumps(model.state_dict()),
    "forward": lambda model, _: model(paddle.ones([1, 3])),
    "initialize": lambda model, _: model.weight.initialize(),
    "move": lambda model, _: model.to("cpu"),
    "move a wrapper": lambda model, _: nn.Sequential(model).to("cpu"),
    "move a tensor": lambda model, _: model.weight.cpu(),
    "save": lambda model, path: paddle.save(model.state_dict(), str(path / "model.pdparams")),
}


@pytest.mark.parametrize("name", MISUSES)
def test_using_a_deferred_model_says_what_to_do_and_loses_nothing(name, tmp_path):
    model = deferred(lambda: nn.Linear(3, 2))
    with pytest.raises(HyperinitError, match=r"deferred.*hyperinit\.materialize"):
        MISUSES[name](model, tmp_path)
    assert_same_weights(hyperinit.materialize(model, seed=0), built(lambda: nn.Linear(3, 2)))


@pytest.mark.parametrize("include_buffers", [False, True])
def test_nothing_of_ours_stays_on_a_materialised_model(include_buffers):
    def build():
        model = network()
        model.register_buffer("table", paddle.arange(3))
        return model

    def traces(model):
        layers = model.sublayers(include_self=True)
        attributes = [sorted(vars(each)) for each in (*layers, *model.state_dict().values())]
        return attributes, [(len(x._forward_pre_hooks), type(x._buffers)) for x in layers]

    model = hyperinit.materialize(deferred(build, include_buffers), seed=0)
    assert traces(model) == traces(build())


def test_a_constructor_that_tests_for_memory_still_writes():
    class Careful(nn.Linear):
        def __init__(self):
            super().__init__(2, 2)
            assert not self.weight._is_initialized()
            if self.weight._is_initialized():
                self.weight.data.fill_(3)

    assert built(Careful).weight.tolist() == [[3, 3], [3, 3]]


def test_a_deferred_model_is_freed():
    reference = weakref.ref(deferred(network)[1].weight)
    gc.collect()
    assert reference() is None


def test_an_optimizer_and_a_hook_from_before_materialize_work():
    model, seen = deferred(lambda: nn.Linear(3, 2)), []
    optimizer = paddle.optimizer.SGD(1.0, model.parameters())
    model.bias.register_hook(lambda gradient: seen.append(gradient.tolist()))
    hyperinit.materialize(model, seed=0)(paddle.ones([1, 3])).sum().backward()
    optimizer.step()
    assert (seen, model.bias.tolist()) == ([[1, 1]], [-1, -1])


def test_values_are_installed_without_a_copy():
    model, array = deferred(lambda: nn.Linear(3, 2)), np.ones((3, 2), "float32")
    hyperinit.plugins.choice.named("paddle").adapter().install(infos(model)["weight"], array, "cpu")
    assert model.weight.data_ptr() == array.ctypes.data


def test_a_real_tensor_is_loaded_in_its_own_memory():
    layer = nn.Linear(3, 2)
    address, row = layer.weight.data_ptr(), layer.weight.detach()[1]
    hyperinit.load(layer, {"weight": np.full((3, 2), 7), "bias": np.zeros(2)}, saved_by="paddle")
    assert (layer.weight.data_ptr(), row.tolist()) == (address, [7, 7])


def test_a_weight_larger_than_memory_can_be_built_and_written():
    def build():
        layer = nn.Embedding(1 << 22, 1 << 14, padding_idx=0)  # 256 GiB
        layer.weight.data[1:3, :2].fill_(2)
        layer.weight.data = layer.weight * 0.5 + paddle.zeros(layer.weight.shape)
        return layer

    plan = hyperinit.ShardPlan(hyperinit.Mesh(tp=1 << 20), {"*": hyperinit.Shard(0)}, rank=0)
    assert values(built(build, plan=plan).weight)[:3, :2].tolist() == [[0, 0], [1, 1], [1, 1]]


def test_another_thread_computes_and_draws_as_usual():
    results = []

    def work():
        layer = nn.LSTM(2, 3)
        results.append(layer(paddle.randn([1, 4, 2]))[0].numpy().shape)

    with hyperinit.init_empty_weights(backend="paddle"):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert results == [(1, 4, 3)]


def test_every_patch_is_removed():
    def state():
        owners = [paddle._C_ops, paddle._legacy_C_ops, paddle.tensor.math, paddle.Tensor]
        owners += [paddle.base.framework.EagerParamBase, paddle.distributed.stream, nn.Layer]
        owners += [nn.Embedding, *nn.LSTM.__mro__]
        owners += [*nn.initializer.Normal.__mro__, nn.initializer.Orthogonal]
        return [{name: id(value) for name, value in vars(each).items()} for each in owners]

    gc.collect()  # The guard on ``data`` goes with the last deferred tensor.
    before = state()
    with hyperinit.init_empty_weights(backend="paddle"):
        assert state() != before
    assert state() == before


DEVICES = [paddle.CPUPlace(), paddle.ones([1]).place]
DEVICES += [paddle.device("cpu")] if callable(paddle.device) else []  # from Paddle 3.3


@pytest.mark.parametrize("device", DEVICES)
def test_a_real_block_takes_paddles_device_objects_and_gives_plain_values(device):
    paddle.seed(3)
    plain = network()
    paddle.seed(3)
    with hyperinit.init_empty_weights(backend="paddle"), hyperinit.init_on_device(device, True):
        model = network()
    assert not recipes(model)
    assert_same_weights(model, plain)


def test_static_graph_mode_is_refused():
    paddle.enable_static()
    try:
        with pytest.raises(HyperinitError, match="disable_static"):
            deferred(network)
    finally:
        paddle.disable_static()


def test_a_dtype_that_paddle_lacks_is_refused():
    model = deferred(network)
    with pytest.raises(HyperinitError, match="Paddle has no dtype float8_e3m4"):
        hyperinit.materialize(model, seed=0, dtype="float8_e3m4")
    assert_same_weights(hyperinit.materialize(model, seed=0), built(network))


IN_A_FRESH_PROCESS = """
import sys
import hyperinit.platforms.paddle
from hyperinit.plugins.registry import registry

assert "paddle" not in sys.modules
import paddle

paddle.compat.enable_torch_proxy()
import torch

assert torch.nn.Linear and not registry().backends["torch"].imported
with hyperinit.init_empty_weights():
    layer = paddle.nn.Linear(2, 2)
assert not layer.weight._is_initialized()
assert hyperinit.materialize(layer).weight.numpy().any()
"""


def test_the_package_imports_no_paddle_and_paddles_stand_in_is_not_taken_for_torch():
    done = subprocess.run(
        [sys.executable, "-c", IN_A_FRESH_PROCESS], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr

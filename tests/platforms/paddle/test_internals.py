"""What we rely on beyond Paddle's documented interface. A failure here names what has changed."""

import inspect
import sys

import paddle
import paddle.distributed as dist
import pytest
from paddle import nn

from hyperinit import HyperinitError
from hyperinit.platforms.paddle import formulas, hyperinit_backends, internals, operators, replay
from tests.platforms.paddle.models import VERSION


def test_every_operation_that_we_name_exists():
    named = {*formulas.FORMULAS, *replay._RESHAPING, *operators._RANDOM, *operators._NEEDS_VALUES}
    named |= {*operators._WRITTEN, *operators._REBINDING, *operators._NEEDS_LAYOUT_ONLY}
    known = {name for _, _, name in internals.operator_bindings()} | set(internals.TENSOR_METHODS)
    known |= {"set_data", "strides", "offset"}  # These are properties.
    lacking = {name for name in internals.TENSOR_METHODS if not hasattr(paddle.Tensor, name)}
    newer = {"random", "random_", "dropout_", *internals.OPTIONAL} if VERSION < (3, 3) else set()
    assert (named - known) | lacking <= newer


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (paddle, "__version__", "3.0.0", "3.0.0 is too old"),
        (paddle._C_ops, "gaussian", None, "lacks 'paddle._C_ops.gaussian'"),
    ],
)
def test_a_version_that_cannot_work_is_refused(owner, name, value, message, monkeypatch):
    monkeypatch.setattr(owner, name, value) if value else monkeypatch.delattr(owner, name)
    with pytest.raises(HyperinitError, match=rf"{message}.*works with Paddle 3\.1 to 3\.3"):
        hyperinit_backends()[0].load()


def test_no_operator_that_sounds_random_is_unaccounted_for():
    names = {name for _, _, name in internals.operator_bindings() if "_grad" not in name}
    random = {name for name in names if any(word in name for word in ("rand", "gauss", "uniform"))}
    assert random - operators._RANDOM == {
        "random_routing",
        "random_routing_",
    }  # It is given its noise.


def test_every_public_function_that_is_an_operator_is_found():
    found = {(id(namespace), key) for namespace, key, _ in internals.operator_bindings()}
    for module in (paddle, paddle.tensor, paddle.linalg, nn.functional, sys.modules["paddle.fft"]):
        bare = [key for key, value in vars(module).items() if inspect.isbuiltin(value)]
        assert [key for key in bare if (id(vars(module)), key) not in found] == []


@pytest.mark.parametrize("kind", internals.SETTINGS, ids=lambda kind: kind.__name__)
def test_an_initialiser_keeps_its_settings_where_we_look(kind):
    takes_array = kind is nn.initializer.NumpyArrayInitializer
    init = kind(paddle.ones([1]).numpy()) if takes_array else kind()
    unused = {"_seed", "_force_cpu", "_diag_num", "_diag_step", "_diag_val"}
    assert set(vars(init)) - unused == set(internals.SETTINGS[kind])


def test_lazy_guard_and_shard_tensor_hand_on_the_initialiser():
    with paddle.LazyGuard():
        weight = nn.Linear(2, 2).weight
    shard = dist.shard_tensor(weight, dist.ProcessMesh([0, 1], ["x"]), [dist.Shard(0)])
    function = internals.unwrapped(internals.init_function(shard))
    assert function is internals.init_function(weight)
    assert isinstance(internals.lazy_initializer(function), nn.initializer.XavierInitializer)
    assert (internals.has_memory(shard), internals.local_shape(shard)) == (False, (1, 2))


def test_layer_to_calls_the_method_that_we_replace():
    layer, seen = nn.Linear(2, 2, bias_attr=False), []
    vars(layer)[internals.CAST_METHOD] = lambda *args: seen.append(args)
    layer.to(dtype="float16")
    ((tensor, *settings),) = seen
    assert tensor is layer.weight
    assert settings == [None, "float16", True]


def test_a_devices_place_is_of_the_class_that_replay_replaces():
    kinds = (paddle.CPUPlace, paddle.CUDAPlace, paddle.XPUPlace, paddle.CustomPlace)
    assert all(issubclass(kind, internals.Place) for kind in kinds)


def test_placements_tell_their_options_in_print():
    assert internals.shard_options(dist.Shard(1, split_factor=3)) == {"dim": 1, "split_factor": 3}
    assert internals.shard_options(dist.Shard(0, shard_order=1)) == {"dim": 0, "shard_order": 1}


def test_wrappers_hold_the_model_under_the_names_that_we_drop():
    for name, kinds in internals.WRAPPERS.items():
        assert all(f"self.{name} = layer" in inspect.getsource(kind.__init__) for kind in kinds)


def test_a_seeded_draw_repeats_and_leaves_the_generator_alone():
    paddle.seed(1)
    expected = paddle.rand([2]).tolist()
    paddle.seed(1)
    draws = []
    for seed in (1 << 62, 1 << 62, 5):
        with internals.seeded(seed):
            draws.append(paddle.rand([2]).tolist())
    assert draws[0] == draws[1] != draws[2]
    assert paddle.rand([2]).tolist() == expected

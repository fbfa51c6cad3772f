"""Loading, sharding, second blocks and saving, where tensors are tied or share their memory."""

import copy
import gc
import warnings
import weakref

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.nn import initializer as init

import hyperinit
from hyperinit import HyperinitError, HyperinitWarning
from hyperinit.platforms.paddle import guards, internals
from tests.platforms.paddle.models import assert_same_weights, built, deferred, holding, values


def linear():
    return nn.Linear(4, 4, bias_attr=False)


def pair():
    return holding(a=linear(), b=linear())


def tie(model):
    model.b.weight = model.a.weight
    return model


def by_rows(tensor):
    return dist.shard_tensor(tensor, dist.ProcessMesh([0, 1], ["tp"]), [dist.Shard(0)])


@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_a_normalised_layer_loads_without_a_warning(norm):
    plain, model = norm(linear()), deferred(lambda: norm(linear()))
    with warnings.catch_warnings():
        warnings.simplefilter("error", HyperinitWarning)
        hyperinit.load(model, plain.state_dict())
    assert_same_weights(model, plain)
    np.testing.assert_array_equal(*(values(each(paddle.eye(4))) for each in (model, plain)))


@pytest.mark.parametrize("dtype", [None, "float64"])
def test_views_follow_loaded_weights(dtype):
    def build():
        fused, layer = paddle.randn([4, 4]), linear()
        model = holding(q=nn.Parameter(fused[:2]), k=nn.Parameter(fused[2:]), fused=fused, l=layer)
        model.columns, model.listed = layer.weight.detach()[:, 1:3], [layer.weight.detach().T]
        return model

    plain, model = build(), deferred(build)
    hyperinit.load(model, plain.state_dict(), seed=0, dtype=dtype)
    for get in (lambda m: m.q, lambda m: m.fused, lambda m: m.columns, lambda m: m.listed[0]):
        np.testing.assert_array_equal(values(get(model)), values(get(plain)))


def on_one_memory():
    model = pair()
    model.b.weight.data = model.a.weight.data
    return model


def test_parameters_on_one_memory_stay_equal_in_training():
    model = built(on_one_memory)
    model.a(paddle.ones([1, 4])).sum().backward()
    paddle.optimizer.SGD(1.0, model.parameters()).step()
    np.testing.assert_array_equal(values(model.b.weight), values(built(pair).a.weight) - 1)


@pytest.mark.filterwarnings("ignore:.*computed or copied from")
def test_loaded_values_part_parameters_on_one_memory_with_a_warning():
    model = deferred(on_one_memory)
    with pytest.warns(HyperinitWarning, match="no longer share"):
        hyperinit.load(model, {"b.weight": paddle.ones([4, 4])}, missing="init", seed=0)
    assert (values(model.b.weight) == 1).all()


def test_overlapping_parameters_keep_their_loaded_values():
    def build():
        fused = paddle.randn([3])
        return holding(a=nn.Parameter(fused[:2]), b=nn.Parameter(fused[1:]), fused=fused)

    model = deferred(build)
    with pytest.warns(HyperinitWarning, match="no longer share"):
        hyperinit.load(model, {"a": np.ones(2), "b": np.zeros(2)}, seed=0)
    assert (model.a.tolist(), model.b.tolist()) == ([1, 1], [0, 0])


def copies():
    first = linear()
    return holding(a=first, b=copy.deepcopy(first))


SECOND_BLOCKS = {
    "tie": (pair, tie),
    "values": (pair, lambda model: model.b.weight.set_value(model.a.weight)),
    "copy": (pair, lambda model: setattr(model, "b", copy.deepcopy(model.a))),
    "new draw": (copies, lambda model: init.Normal()(model.a.weight)),
}


@pytest.mark.parametrize("name", SECOND_BLOCKS)
def test_a_stage_gets_the_whole_models_weights_after_a_second_block(name):
    build, change = SECOND_BLOCKS[name]
    whole = deferred(build)
    stage = copy.deepcopy(whole)
    deferred(lambda: (change(whole), change(stage)))
    del stage.a
    assert_same_weights(*(hyperinit.materialize(each, seed=0).b for each in (stage, whole)))


def test_a_second_block_does_not_hide_renumbered_layers():
    model = deferred(lambda: holding(layers=nn.LayerList([linear(), linear()])))
    del model.layers[0]
    deferred(lambda: init.Normal()(model.layers[0].weight))
    with pytest.warns(HyperinitWarning, match="renumbered"):
        hyperinit.materialize(model, seed=0)


@pytest.mark.parametrize("run", [deferred, lambda work: work()], ids=["in a block", "outside"])
def test_a_tied_weight_and_a_buffer_can_be_sharded(run):
    def build():
        return tie(holding(a=linear(), b=linear(), noise=paddle.randn([4, 4])))

    def shard():
        model.a.weight = by_rows(model.a.weight)
        model.b.weight = by_rows(model.b.weight)
        model.register_buffer("noise", by_rows(model.noise))

    model, whole = deferred(build), built(build)
    run(shard)
    hyperinit.materialize(model, seed=0)
    for get in (lambda m: m.a.weight, lambda m: m.b.weight, lambda m: m.noise):
        np.testing.assert_array_equal(values(get(model)._local_value()), values(get(whole))[:2])


@pytest.mark.parametrize("run", [deferred, lambda work: work()], ids=["in a block", "outside"])
def test_a_write_to_a_deferred_local_part_is_refused(run):
    layer = deferred(linear)
    layer.weight = by_rows(layer.weight)
    with pytest.raises(HyperinitError, match="local part would be lost"):
        run(lambda: layer.weight._local_value().set_value(paddle.ones([2, 4])))


SAVERS = {
    "model.pdparams": paddle.save,
    "model.safetensors": lambda state, path: paddle.save(state, path, safetensors=True),
    "distributed": dist.save_state_dict,
}


@pytest.mark.parametrize("name", SAVERS)
def test_saving_in_a_block_writes_the_values_that_the_model_gets(name, tmp_path):
    if name.endswith("safetensors"):
        pytest.importorskip("safetensors")
    model, loaded = deferred(linear), deferred(linear)
    with pytest.warns(HyperinitWarning, match="read a random value"):
        deferred(lambda: SAVERS[name](model.state_dict(), str(tmp_path / name)))
    hyperinit.load(loaded, tmp_path / name, saved_by="paddle")
    assert_same_weights(loaded, hyperinit.materialize(model, seed=0))


@pytest.mark.parametrize(("holder", "source"), ["ab", "ba"])
def test_a_tie_made_after_the_block_outlives_its_first_holder(holder, source):
    whole, stage = deferred(pair), deferred(pair)
    for model in (whole, stage):
        getattr(model, holder).weight = getattr(model, source).weight
    del stage.a
    ours, theirs = (hyperinit.materialize(model, seed=0).b.weight for model in (stage, whole))
    np.testing.assert_array_equal(values(ours), values(theirs))


def test_assigning_data_outside_a_block_shares_the_memory():
    model = deferred(pair)
    model.b.weight.data = model.a.weight.data
    assert_same_weights(hyperinit.materialize(model, seed=0), built(on_one_memory))
    assert model.b.weight.data_ptr() == model.a.weight.data_ptr()


def test_assigning_a_cast_to_data_outside_a_block_keeps_the_recipe():
    layer = deferred(linear)
    layer.weight.data = layer.weight.detach().astype("float64")
    assert_same_weights(hyperinit.materialize(layer, seed=0), built(linear, dtype="float64"))


def test_assigning_a_buffers_data_outside_a_block_shares_the_memory():
    model = deferred(lambda: holding(a=paddle.randn([2]), b=paddle.randn([2])))
    model.b.data = model.a.data
    hyperinit.materialize(model, seed=0)
    assert model.b.data_ptr() == model.a.data_ptr()
    np.testing.assert_array_equal(values(model.b), values(model.a))


def test_assigning_data_without_values_outside_a_block_draws_a_warning():
    layer = deferred(linear)
    with paddle.LazyGuard():
        layer.weight.data = linear().weight
    with pytest.warns(HyperinitWarning, match="had no effect"):
        hyperinit.materialize(layer, seed=0)


class OwnParameter(paddle.base.framework.EagerParamBase):
    pass


@pytest.mark.parametrize("read", ["numpy", "item", "tolist", "__float__"])
@pytest.mark.parametrize("name", ["buffer", "own"])
def test_the_data_of_any_deferred_tensor_refuses_to_be_read(name, read):
    def build():
        own = OwnParameter([1], "float32")
        nn.initializer.Normal()(own)
        return holding(buffer=paddle.randn([1]), own=own)

    model = deferred(build)
    assert type(model.own) is OwnParameter
    with pytest.raises((HyperinitError, AssertionError), match=r"is deferred|not initialized"):
        getattr(getattr(model, name).data, read)()
    tensor = getattr(hyperinit.materialize(model, seed=0), name)
    assert tensor.data.item() == tensor.item() != 0


@pytest.mark.parametrize(
    "use", [lambda w: paddle.ones([4, 4]).copy_(w, True), lambda w: w.view([16])]
)
def test_what_would_find_no_values_in_a_deferred_tensor_is_refused(use):
    with pytest.raises(HyperinitError, match="is deferred"):
        use(deferred(linear).weight)


@pytest.mark.parametrize("way", ["data", "nn.Parameter"])
def test_a_tensor_that_takes_deferred_data_outside_a_block_can_only_be_loaded(way):
    layer, weight = linear(), deferred(linear).weight
    if way == "data":
        layer.weight.data = weight
    else:
        layer.weight = nn.Parameter(weight)
    with pytest.raises(HyperinitError, match="is deferred"):
        layer.weight.numpy()
    with pytest.raises(HyperinitError, match="outside a block"):
        hyperinit.materialize(layer, seed=0)
    hyperinit.load(layer, {"weight": paddle.ones([4, 4])})
    assert (values(layer.weight) == 1).all()


def test_paddles_classes_are_its_own_again_once_nothing_is_deferred(monkeypatch):
    gc.collect()
    monkeypatch.setattr(guards.ClassGuards, "_held", weakref.WeakSet())  # less other tests' models
    for owner, name, _ in guards._CLASS_GUARDS:
        if name in guards._PLAIN:
            monkeypatch.setattr(owner, name, guards._PLAIN[name])
    kept, dropped = deferred(linear), deferred(linear)
    hyperinit.materialize(kept, seed=0)
    assert paddle.Tensor.data is not internals.DATA
    del dropped
    gc.collect()
    assert paddle.Tensor.data is internals.DATA


def test_a_deferred_models_parameters_can_be_counted():
    layer = deferred(lambda: nn.Linear(1 << 20, 1 << 20))
    layer.weight = by_rows(layer.weight)
    assert sum(each.numel() for each in layer.parameters()).item() == (1 << 40) + (1 << 20)


def test_a_distributed_checkpoint_does_not_leave_deferred_tensors_out(tmp_path):
    with pytest.raises(HyperinitError, match="is deferred"):
        dist.save_state_dict(deferred(linear).state_dict(), str(tmp_path))


def test_a_tied_weight_that_lazy_guard_let_shrink_is_refused():
    with paddle.LazyGuard():
        model = tie(pair())
    model.a.weight = by_rows(model.a.weight)
    with pytest.raises(HyperinitError, match="shard_tensor has shrunk"):
        hyperinit.materialize(model, seed=0)

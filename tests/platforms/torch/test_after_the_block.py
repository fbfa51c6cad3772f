"""What people do to a deferred model before they fill it."""

import copy
import gc
import pickle
import sys
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn

from hyperinit import HyperinitError, HyperinitWarning, init_empty_weights, load, materialize


@init_empty_weights(include_buffers=True, backend="torch")
def network():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))


def filled(model, **options):
    return materialize(model, seed=0, **options).state_dict()


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_casts_and_copies_keep_recipes():
    model = copy.deepcopy(copy.deepcopy(network().half()).to(torch.bfloat16))
    assert_equal(filled(model), materialize(network(), seed=0).bfloat16().state_dict())


def test_more_casts_than_pythons_stack_is_deep():
    with init_empty_weights(backend="torch"):
        model, once = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False).half()
        for _ in range(sys.getrecursionlimit() // 2):
            model.float().half()
    assert_equal(filled(model), filled(once))


def test_a_cast_model_can_be_written_in_a_later_block():
    model = network().double()
    with init_empty_weights(backend="torch"), torch.no_grad():
        model[0].weight.mul_(2)[1] = 0
    expected = filled(network())["0.weight"].double() * 2
    expected[1] = 0
    assert_equal(filled(model)["0.weight"], expected)


@pytest.mark.parametrize("write", [nn.init.zeros_, nn.init.trunc_normal_, lambda w: w.data.zero_()])
@pytest.mark.parametrize(
    "make", [lambda: nn.Parameter(torch.ones(2)), lambda: nn.LayerNorm(2).weight]
)
@pytest.mark.parametrize("later", [nullcontext, partial(init_empty_weights, backend="torch")])
def test_a_write_to_a_parameter_that_no_layer_holds_is_noticed(make, write, later):
    def attached(write):
        with init_empty_weights(backend="torch"):
            weight, layer = make(), nn.Module()
        gc.collect(0)
        write(weight)
        with later():
            layer.weight = weight
        return layer

    assert filled(attached(lambda weight: None))["weight"].tolist() == [1, 1]
    with pytest.raises(HyperinitError, match="written outside a block"):
        filled(attached(write))


def test_a_later_block_draws_as_the_first_would_have():
    def reset(model):
        model[2].weight = model[0].weight
        nn.init.normal_(model[0].weight)
        return model

    with init_empty_weights(backend="torch"):
        at_once, later = reset(network()), reset(network())
    with init_empty_weights(backend="torch"):
        nn.init.normal_(later[2].weight)
    later[0] = nn.Identity()
    assert_equal(filled(later)["2.weight"], filled(at_once)["2.weight"])


def tie(model):
    model[2].weight = model[0].weight


@pytest.mark.parametrize("change", [tie, lambda model: model[0].reset_parameters()])
def test_a_later_block_decides_who_owns_a_draw(change):
    def build():
        with init_empty_weights(backend="torch"):
            layer = nn.Linear(4, 4)
            model = nn.Sequential(layer, nn.Linear(4, 4), copy.deepcopy(layer))
        with init_empty_weights(backend="torch"):
            change(model)
        return model

    stage = build()
    stage[0] = nn.Identity()
    assert_equal(filled(stage)["2.weight"], filled(build())["2.weight"])


def test_a_later_block_adds_a_parameter_and_draws_into_a_real_buffer():
    def change(model):
        model.extra = nn.Parameter(torch.empty(4))
        nn.init.normal_(model.extra)
        model.running_mean.normal_()
        return model

    with init_empty_weights(backend="torch"):
        at_once, later = change(nn.BatchNorm1d(4)), nn.BatchNorm1d(4)
    with init_empty_weights(backend="torch"):
        change(later)
    assert_equal(filled(later), filled(at_once))


def test_views_of_loaded_weights_follow_them():
    def build():
        model = nn.utils.spectral_norm(nn.Linear(4, 4))
        model.fused = torch.randn(4, 4)
        model.q, model.k = map(nn.Parameter, model.fused.chunk(2))
        return model

    plain, model = build(), init_empty_weights(backend="torch")(build)()
    load(model, plain.state_dict())
    assert_equal(model.state_dict(), plain.state_dict())
    assert_equal((model.fused, model.weight), (plain.fused, plain.weight))


def test_views_that_are_loaded_with_different_values_part():
    with init_empty_weights(backend="torch"):
        model = nn.ParameterList(map(nn.Parameter, [torch.randn(4)] * 2))
    with (
        pytest.warns(HyperinitWarning, match="computed or copied from"),
        pytest.warns(HyperinitWarning, match="no longer share"),
    ):
        load(model, {"1": torch.ones(4)}, missing="init", seed=0)
    assert_equal(model[1], torch.ones(4))


def test_a_tie_made_after_the_block():
    model = network()
    model[2].weight = model[0].weight
    assert_equal(filled(model.double())["2.weight"], filled(network())["0.weight"].double())
    assert model[2].weight is model[0].weight


@pytest.mark.parametrize(("holder", "source"), [(0, 2), (2, 0)])
def test_a_tie_made_after_the_block_outlives_its_first_holder(holder, source):
    whole, stage = network(), network()
    for model in (whole, stage):
        model[holder].weight = model[source].weight
    stage[0] = nn.Identity()
    assert_equal(filled(stage)["2.weight"], filled(whole)["2.weight"])


@pytest.mark.parametrize("where", [nullcontext, partial(init_empty_weights, backend="torch")])
def test_a_later_tie_does_not_hide_renumbering(where):
    model = network()
    del model[1]
    with where():
        model[1].bias = model[0].bias
    with pytest.warns(HyperinitWarning, match="built as '2.weight'"):
        materialize(model, seed=0)


def test_parameters_that_share_memory_still_do():
    with init_empty_weights(backend="torch"):
        model = network()
        model[2].weight = nn.Parameter(model[0].weight.T)
    materialize(model, seed=0)
    model[0].weight.data[0, 1] = 5
    assert_equal(model[2].weight, model[0].weight.T)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda m: nn.init.zeros_(m[2].weight), "written outside a block"),
        (lambda m: m[2].weight.detach()[0].mul_(2), "written outside a block"),
        (lambda m: (tie(m), nn.init.zeros_(m[2].weight)), "written outside a block"),
        (lambda m: m[2].apply(lambda it: it.weight.data.normal_()), "written outside a block"),
        (lambda m: m[2].apply(lambda it: it.weight.data[0].zero_()), "written outside a block"),
        (lambda m: m[2].apply(lambda it: nn.init.trunc_normal_(it.weight)), "written outside a"),
        (lambda m: m[2].apply(lambda it: nn.init.orthogonal_(it.weight.data)), "written outside"),
        (lambda m: setattr(m[2].weight, "data", m[2].weight.data * 2), "no recipe"),
        (lambda m: setattr(m[2], "weight", nn.Parameter(m[2].weight * 2)), "no recipe"),
        (lambda m: m[2].weight.data.normal_(std=1e-3), "written outside a block"),
        (lambda m: nn.init.trunc_normal_(m[2].weight), "written outside a block"),
        (lambda m: nn.init.trunc_normal_(m[2].weight.data[:2]), "written outside a block"),
        (lambda m: nn.init.trunc_normal_(m[2].weight.T), "written outside a block"),
        (lambda m: nn.init.orthogonal_(torch.chunk(m[2].weight, 2)[1]), "written outside a block"),
        (lambda m: torch.detach(m[2].weight).flatten().data.zero_(), "written outside a block"),
        (lambda m: setattr(m[2].weight, "data", m[2].weight.double().mul_(2)), "written outside"),
        (lambda m: m[2].weight.untyped_storage().fill_(0), "written outside a block"),
        (lambda m: m[2].weight.data.untyped_storage().__setitem__(slice(4), 0), "written outside"),
        (lambda m: m[2].weight.untyped_storage().copy_(torch.UntypedStorage(64)), "written out"),
        (lambda m: m[2].weight.storage().fill_(2), "written outside a block"),
        (lambda m: m[2].weight.storage().__setitem__(0, 2), "written outside a block"),
        (lambda m: m[2].weight.storage().copy_(torch.ones(16).storage()), "written outside"),
    ],
)
@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
@pytest.mark.parametrize(
    "then", [lambda m: m, nn.Module.half, copy.deepcopy], ids=["at once", "cast", "copied"]
)
def test_what_was_not_recorded_is_refused(spoil, message, then):
    model = network()
    spoil(model)
    with pytest.raises(HyperinitError, match=rf"Tensor '[02]\.weight' [^\n]*{message}"):
        materialize(then(model), seed=0)
    assert model[0].weight.is_meta


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
@pytest.mark.parametrize("method", ["storage", "untyped_storage"])
def test_a_write_to_a_storage_that_was_kept_from_the_block_is_refused(method):
    with init_empty_weights(backend="torch"):
        model = nn.Linear(2, 2)
        memory = getattr(model.weight, method)()
    memory.fill_(0)
    with pytest.raises(HyperinitError, match="'weight' was written outside a block"):
        materialize(model, seed=0)


def test_another_subclass_keeps_its_operators_beside_a_deferred_weight():
    class Marked(torch.Tensor):
        pass

    weight = network()[0].weight
    marked = torch.empty_like(weight).as_subclass(Marked)
    assert type(weight + marked) is type(marked + weight) is Marked


@pytest.mark.parametrize("hide", [copy.deepcopy, nn.Module.half])
def test_a_missed_write_is_not_forgotten_until_it_is_overwritten(hide):
    model = network()
    nn.init.zeros_(model[2].weight)
    model = hide(model)
    with pytest.raises(HyperinitError, match="written outside a block"):
        materialize(model, seed=0)
    with init_empty_weights(backend="torch"):
        nn.init.ones_(model[2].weight)
    assert filled(model)["2.weight"].unique().tolist() == [1]


def test_an_apply_that_writes_nothing_changes_nothing():
    model, seen = network(), []
    looked = model.apply(lambda it: seen.extend(p.data.is_meta for p in it.parameters(False)))
    assert looked is model
    assert seen == [True] * 6
    assert_equal(filled(model), filled(network()))


def test_a_layer_may_use_the_name_apply_for_something_else():
    class Early(nn.Module):
        def __init__(self):
            super().__init__()
            self.apply, self.weight = torch.relu, nn.Parameter(torch.ones(2))

    class Static(nn.Linear):
        apply = staticmethod(max)

    with init_empty_weights(backend="torch"):
        model = nn.Sequential(Early(), nn.Linear(2, 2), Static(2, 2))
        model[1].apply = torch.tanh
    assert [layer.apply for layer in model] == [torch.relu, torch.tanh, max]
    assert [layer.apply for layer in materialize(model, seed=0)] == [torch.relu, torch.tanh, max]


def with_a_table_and_a_tie():
    with init_empty_weights(backend="torch"):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
        model.register_buffer("rotary", torch.arange(4.0))
        tie(model)
    return model


@pytest.mark.parametrize("then", [lambda m: m, nn.Module.double, copy.deepcopy])
def test_recipes_ties_and_real_buffers_survive_to_empty(then):
    model = then(with_a_table_and_a_tie().to_empty(device="cpu"))
    addresses = [each.data_ptr() for each in model.parameters()]
    assert_equal(filled(model), filled(then(with_a_table_and_a_tie())))
    assert model[2].weight is model[0].weight
    assert [each.data_ptr() for each in model.parameters()] == addresses


@pytest.mark.parametrize("write", [nn.init.ones_, lambda weight: weight.data.fill_(1)])
@pytest.mark.parametrize("then", [lambda m: m, nn.Module.double, copy.deepcopy])
def test_what_was_written_after_to_empty_is_left_alone(write, then):
    model = network().to_empty(device="cpu")
    write(model[0].weight)
    with pytest.warns(HyperinitWarning, match="'0.weight'.* after to_empty"):
        ours = filled(then(model))
    assert ours["0.weight"].unique().tolist() == [1]
    assert_equal(ours["2.weight"].float(), filled(network())["2.weight"])


def test_a_cast_through_data_keeps_the_recipe():
    model = network().bfloat16()
    for parameter in model.parameters():
        parameter.data = parameter.data.to(torch.float32)
    assert_equal(filled(model)["0.weight"], filled(network())["0.weight"])
    model = network()
    model[0].weight.data = model[0].weight.data.double()
    model[0].weight.data.zero_()
    with pytest.raises(HyperinitError, match="written outside a block"):
        filled(model)


@pytest.mark.parametrize("take", [lambda weight: weight, lambda weight: weight.data])
def test_a_new_parameter_on_a_deferred_one_has_its_class_and_recipe(take):
    class Special(nn.Parameter):
        pass

    model = network()
    assert type(model[0].weight) in (nn.Parameter, torch.Tensor)
    model[0].weight = Special(take(model[0].weight))
    assert_equal(filled(model), filled(network()))
    assert (type(model[0].weight), vars(model[0].weight)) == (Special, {})


def test_a_write_to_a_model_built_in_inference_mode_is_noticed():
    with torch.inference_mode():
        model = network()
        nn.init.zeros_(model[0].weight)
    with pytest.raises(HyperinitError, match="written outside a block"):
        filled(model)


def test_assigning_one_name_of_a_tie_is_refused():
    model = with_a_table_and_a_tie()
    model.load_state_dict({"0.weight": torch.ones(4, 4)}, assign=True, strict=False)
    with pytest.raises(HyperinitError, match=r"'2\.weight' was tied"):
        filled(model)
    tie(model)
    assert filled(model)["2.weight"].unique().tolist() == [1]


@pytest.mark.filterwarnings("ignore:.*will be deprecated")
def test_loading_into_a_deferred_state_dict_points_to_load(tmp_path, monkeypatch):
    from torch.distributed import checkpoint

    model, dist = network(), torch.distributed
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    # Freed at once, PyTorch 2.6's group can hold the GIL and wait for a thread that needs it.
    _kept_until_the_end = dist.group.WORLD
    try:
        checkpoint.save(filled(network()), checkpoint_id=tmp_path)
        checkpoint.load(model.state_dict(), checkpoint_id=tmp_path)
    finally:
        dist.destroy_process_group()
    with pytest.raises(HyperinitError, match=r"Use hyperinit\.load"):
        filled(model)
    load(model, tmp_path)
    assert_equal(model.state_dict(), filled(network()))


def test_optimizer_state_from_before_the_fill_is_named():
    model = network()
    optimizer = torch.optim.Adagrad(model.parameters())
    with pytest.warns(HyperinitWarning, match="Adagrad made its state while the model was"):
        filled(model)
    assert optimizer.state


def test_an_average_has_the_names_of_its_model():
    average = torch.optim.swa_utils.AveragedModel(network(), device=None)
    assert_equal(materialize(average, seed=0).module.state_dict(), filled(network()))


def test_a_deferred_tensor_that_no_layer_holds_cannot_meet_a_real_one():
    with init_empty_weights(backend="torch"):
        table = torch.randn(4, 4)
    with pytest.raises(HyperinitError, match="no layer holds it"):
        nn.functional.linear(torch.ones(4), table)
    with init_empty_weights(backend="torch"):
        model = nn.ParameterList([table])
    assert materialize(model, seed=0)[0].std() > 0.3


def test_a_deferred_model_can_be_exported():
    program = torch.export.export(network().eval(), (torch.empty(2, 4, device="meta"),))
    assert "linear" in str(program.graph)


def test_pytorchs_own_meta_device_leaves_no_recipe():
    with pytest.raises(HyperinitError, match="'weight', 'bias' has no recipe"):
        materialize(nn.Linear(2, 2, device="meta"))


def test_moving_to_a_real_device_says_what_to_do():
    model = network()
    with pytest.raises(NotImplementedError, match=r"materialize\(model, device="):
        model.to("cpu")
    assert_equal(filled(model), filled(network()))


def test_a_layer_filled_on_its_own_needs_its_name():
    with pytest.warns(HyperinitWarning, match="built as '2.weight'"):
        materialize(network()[2], seed=0)
    assert_equal(filled(network()[2], rename={"": "2"})["bias"], filled(network())["2.bias"])


def load_bias(layer, **options):
    load(layer, {"bias": torch.zeros(4)}, missing="init", **options)


@pytest.mark.parametrize("fill", [materialize, load_bias])
def test_parts_that_get_equal_draws_from_being_filled_one_by_one_are_warned_of(fill):
    with init_empty_weights(backend="torch"):
        model = nn.ModuleDict({name: nn.Linear(4, 4) for name in "abcde"})
    fill(model.a, seed=0)
    with pytest.warns(HyperinitWarning, match="'b.weight' gets the same .* as 'a.weight'"):
        fill(model.b, seed=0)
    fill(model.c, seed=0, rename={})
    assert_equal(model.c.weight, model.a.weight)
    fill(model.d, seed=1)
    fill(model.e, seed=0, rename={"weight": "e.weight"})
    assert (model.d.weight != model.a.weight).all()
    assert (model.e.weight != model.a.weight).all()


def test_hooks_optimizers_and_recurrent_layers_survive():
    with init_empty_weights(backend="torch"):
        model = nn.LSTM(3, 3)
    calls, weight = [], model.weight_hh_l0
    weight.register_hook(lambda grad: calls.append("grad"))
    weight.register_post_accumulate_grad_hook(lambda weight: calls.append("accumulated"))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    before = materialize(model, seed=0).weight_hh_l0.clone()
    model(torch.ones(2, 3))[0].sum().backward()
    optimizer.step()
    assert calls == ["grad", "accumulated"]
    assert not torch.equal(model.weight_hh_l0, before)


def test_a_filled_model_is_an_ordinary_one():
    model = materialize(network(), seed=0)
    assert b"hyperinit" not in pickle.dumps(model)
    assert [set(vars(each)) for each in model[:2]] == [
        set(vars(each)) for each in (nn.Linear(1, 1), nn.BatchNorm1d(1))
    ]
    assert model[0].weight.untyped_storage().resizable()  # as FSDP and DeepSpeed need


def test_a_copy_by_pickling_in_a_block_is_refused():
    with init_empty_weights(backend="torch"):
        model = pickle.loads(pickle.dumps(nn.Linear(2, 2)))
    with pytest.raises(HyperinitError, match="'weight', 'bias' was pickled"):
        materialize(model, seed=0)


def test_a_deferred_model_pickles_as_a_meta_model_and_is_freed_at_once():
    model = network()
    assert pickle.loads(pickle.dumps(model)).half()[0].weight.dtype == torch.float16
    gc.disable()
    try:
        layer = weakref.ref(model[0])
        del model
        assert layer() is None
    finally:
        gc.enable()

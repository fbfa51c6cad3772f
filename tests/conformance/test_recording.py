"""One table of recording's rules, which every built-in framework must follow alike."""

import asyncio
import copy
import dataclasses
import gc
import sys
import threading
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

from hyperinit import HyperinitError, HyperinitWarning, load, materialize
from tests.programs.dialects import DIALECTS, dialect


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.backend(name)) for name in DIALECTS])
def f(request):
    """The framework's words."""
    return SimpleNamespace(**dialect(request.param), name=request.param)


def holding(f, **members):
    layer = f.Layer()
    for name, member in members.items():
        setattr(layer, name, member)
    return layer


def pair(f, first=None):
    with f.block():
        return holding(f, a=first() if first else f.linear(4), b=f.linear(4))


def same(f, first, second):
    return np.array_equal(f.to_numpy(first), f.to_numpy(second))


def filled(model):
    return materialize(model, seed=0)


def test_tasks_may_leave_their_blocks_in_any_order(f):
    async def build(waits):
        with f.block():
            model = holding(f, a=f.linear(4))
            for _ in range(waits):
                await asyncio.sleep(0)
            model.b = f.linear(4)
        return filled(model)

    async def both():
        return await asyncio.gather(build(1), build(3))

    for model in asyncio.run(both()):
        assert same(f, model.b.weight, filled(pair(f)).b.weight)
    assert f.to_numpy(f.linear(4).weight).any()  # No block is left open.
    with f.block():
        later = holding(f, gain=f.parameter(f.full((3,), 1)))
    assert f.to_numpy(filled(later).gain).tolist() == [1, 1, 1]


def test_a_generator_may_leave_its_block_inside_another(f):
    def building():
        with f.block():
            yield holding(f, a=f.linear(4), b=f.linear(4))

    generator = building()
    first = next(generator)
    with f.block():
        generator.close()
        second = holding(f, a=f.linear(4), b=f.linear(4))
    assert same(f, filled(first).b.weight, filled(second).b.weight)
    assert same(f, first.b.weight, filled(pair(f)).b.weight)


@pytest.mark.parametrize("made", [nullcontext, "in an earlier block"])
def test_included_buffers_leave_older_tensors_real(f, made):
    with made() if callable(made) else f.block():
        table = f.from_numpy(np.arange(4, dtype="float32"))
        live = f.Layer()
        f.buffer(live, "table", table)
    with f.block(include_buffers=True):
        model = holding(f, a=f.linear(4), b=f.linear(4))
        f.buffer(model.a, "table", table)
        f.buffer(model.b, "table", table)
    assert f.to_numpy(live.table).tolist() == f.to_numpy(table).tolist() == [0, 1, 2, 3]
    assert filled(model).a.table is model.b.table
    assert same(f, model.a.table, table)


@pytest.mark.filterwarnings("ignore::hyperinit.HyperinitWarning")
def test_a_filled_models_buffer_stays_real(f):
    with f.block():
        model = f.linear(4)
        f.buffer(model, "noise", f.from_numpy(np.zeros(8, "float32")))
    half = filled(model).noise[:4]
    with f.block():
        f.copy_(model.noise, f.randn((8,)))
    assert f.to_numpy(model.noise).all()
    assert same(f, half, model.noise[:4])


def with_noise(f):
    layer = f.Layer()
    f.buffer(layer, "noise", f.randn((4,)))
    return layer


@pytest.mark.parametrize("first", ["linear", "Layer"])
@pytest.mark.parametrize("name", ["weight", "extra"])
def test_a_late_tie_outlives_its_first_holder(f, first, name):
    whole, stage = (pair(f, f.Layer if first == "Layer" else None) for _ in range(2))
    for model in (whole, stage):
        setattr(model.a, name, model.b.weight)
    del stage.a
    assert same(f, filled(stage).b.weight, filled(whole).b.weight)
    assert not same(f, whole.b.weight, filled(pair(f)).b.weight)


def test_a_late_tie_of_buffers_outlives_its_first_holder(f):
    def build():
        with f.block():
            model = holding(f, a=with_noise(f), b=with_noise(f))
        model.a.noise = model.b.noise
        return model

    stage = build()
    del stage.a
    assert same(f, filled(stage).b.noise, filled(build()).b.noise)


@pytest.mark.parametrize("second", [lambda layer: layer, copy.deepcopy], ids=["shared", "copied"])
def test_a_stage_that_loses_the_first_holder_of_a_late_layer_warns(f, second):
    whole, first, last = pair(f), pair(f), pair(f)
    for model in (whole, first, last):
        model.b = second(model.a)
    del first.b, last.a
    assert same(f, filled(first).a.weight, filled(whole).a.weight)
    with pytest.warns(HyperinitWarning, match="shared or copied outside a block"):
        filled(last)


def test_a_copy_in_a_later_block_leaves_the_weight_unchanged(f):
    model, expected = pair(f), filled(pair(f)).b.weight
    with f.block():
        model.ema = f.parameter(f.clone(f.data(model.b.weight)))
    model.a.bias = model.b.bias  # A tie has the model looked at again.
    assert same(f, filled(model).b.weight, expected)
    assert same(f, model.ema, expected)


@dataclasses.dataclass
class Helper:
    table: object


HIDING_PLACES = {
    "a list": (lambda x: [x], lambda held: held[0]),
    "five containers": (lambda x: [{"k": ([[x]],)}], lambda held: held[0]["k"][0][0][0]),
    "an object": (Helper, lambda held: held.table),
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_tensor_is_filled_wherever_a_layer_keeps_it(f, place):
    hide, find = HIDING_PLACES[place]
    with f.block():
        model = holding(f, held=hide(f.randn((64,))))
    assert 0.6 < f.to_numpy(find(filled(model).held)).std() < 1.4


def test_a_layer_in_a_list_is_filled_but_not_loaded(f):
    def build():
        with f.block():
            model = holding(f, a=f.linear(4), extra=[f.linear(4), {"k": f.linear(4)}])
            model.a.parent = [model]
        return model

    expected, model = filled(build()), build()
    load(
        model,
        {"a.weight": np.ones((4, 4), "f"), "a.bias": np.ones(4, "f")},
        seed=0,
        saved_by=f.name,
    )
    assert f.to_numpy(model.extra[0].weight).std() > 0.05
    assert same(f, model.extra[1]["k"].weight, expected.extra[1]["k"].weight)
    assert not same(f, model.extra[0].weight, model.extra[1]["k"].weight)


def test_a_shape_that_depends_on_values_is_fixed_with_a_warning(f):
    with f.block():
        values = f.rand((64,))
        with pytest.warns(HyperinitWarning, match="read a random value"):
            model = holding(f, picked=f.parameter(values[values > 0.5]))
    picked = f.to_numpy(filled(model).picked)
    assert 12 < len(picked) < 52
    assert picked.min() > 0.5


def test_a_write_through_a_chain_of_views(f):
    with f.block():
        model = holding(f, w=f.parameter(f.full((2, 4), 1)))
        f.fill_(f.narrow(f.permute(f.data(model.w), (1, 0)), 0, 0, 1), 0.0)
    assert f.to_numpy(filled(model).w).tolist() == [[0, 1, 1, 1]] * 2


def test_a_view_buffer_follows_a_loaded_weight(f):
    with f.block():
        model = holding(f, w=f.parameter(f.randn((4, 4))))
        model.register_buffer("row", f.data(model.w)[1], False)
    stored = np.arange(16, dtype="float32").reshape(4, 4)
    load(model, {"w": stored}, seed=0)
    assert f.to_numpy(model.row).tolist() == [4, 5, 6, 7]


def test_a_write_outside_a_block_is_never_lost(f):
    model = pair(f)
    with pytest.raises((HyperinitError, RuntimeError, ValueError)):  # noqa: PT012
        f.fill_(f.data(model.a.weight), 0.0)  # One of the two refuses.
        filled(model)


def test_threads_that_fill_one_model_take_turns(f):
    model, errors = pair(f), []
    stored = {f"{layer}.weight": np.ones((4, 4), "f") for layer in "ab"}

    def work():
        try:
            load(model, stored, missing="init", seed=0, saved_by=f.name)
        except HyperinitError as error:
            errors.append(error)

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert errors == []
    assert f.to_numpy(model.b.weight).tolist() == [[1] * 4] * 4


def test_a_filled_layer_keeps_nothing_of_ours(f):
    ours, plain = filled(pair(f)), holding(f, a=f.linear(4), b=f.linear(4))
    for layer, theirs in ((ours, plain), (ours.a, plain.a)):
        assert {n: type(v) for n, v in vars(layer).items()} == {
            n: type(v) for n, v in vars(theirs).items()
        }
    assert type(ours.a.weight) is type(plain.a.weight)


def test_a_master_copy_of_a_random_half_precision_weight_draws_a_warning(f):
    def build():
        with f.block():
            model = holding(f, w=f.parameter(f.cast(f.randn((64,)), "float16")))
            model.master = f.parameter(f.cast(f.data(model.w), "float32"))
        return model

    with pytest.warns(HyperinitWarning, match="'master' were cast up"):
        model = filled(build())
    rounded = f.to_numpy(model.master).astype("float16")  # Paddle 3.1's own cast truncates.
    assert np.array_equal(f.to_numpy(model.w), rounded)
    alike = materialize(build(), seed=0, dtype="float32")
    assert same(f, alike.w, alike.master)


def test_the_collector_is_left_as_it_was(f):
    before = gc.get_threshold()
    with f.block():
        model = pair(f)
        assert gc.get_threshold()[2] > before[2] or sys.version_info >= (3, 14)
    with pytest.raises(HyperinitError):
        load(model, {})
    filled(model)
    assert gc.get_threshold() == before

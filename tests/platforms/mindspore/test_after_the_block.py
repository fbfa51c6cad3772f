"""What happens to a deferred model when its block ends, and afterwards."""

import copy
import pickle
from collections import OrderedDict
from contextlib import nullcontext, suppress

import numpy as np
import pytest
from mindspore import Parameter, ParameterTuple, Tensor, mint, nn, ops
from mindspore.common.initializer import initializer

import hyperinit
from tests.platforms.mindspore.models import (
    assert_same,
    deferred,
    deferring,
    holding,
    layer,
    materialized,
)

STORED = np.arange(24, dtype=np.float32).reshape(6, 4)
TIES = ["b.weight = a.weight", "a.weight = b.weight"]
CHANGES = [
    *TIES,
    "a.weight = b.weight = Parameter(initializer('normal', (6, 4)))",
    "a.weight.set_data(initializer('normal', (6, 4)))",
    "a.weight.set_data(b.weight)",
    "b.weight.normal_(); a.weight.copy_(b.weight)",
    "b.weight = Parameter(a.weight.T)",
    "model.a = layer(); model.b = copy.deepcopy(model.a)",
]


def copies():
    first = layer()
    return holding(a=first, b=copy.deepcopy(first))


def layers():
    return holding(a=layer(), b=layer())


def changed(model, code):
    names = {"Parameter": Parameter, "initializer": initializer, "layer": layer, "copy": copy}
    exec(code, {**names, "model": model, "a": model.a, "b": model.b})
    return model


@pytest.mark.parametrize("build", [layers, copies])
@pytest.mark.parametrize(
    ("code", "where"),
    [*((code, deferring) for code in CHANGES), *((code, nullcontext) for code in TIES)],
)
def test_a_later_change_gives_a_stage_the_weights_of_one_block(build, code, where):
    expected = materialized(deferred(lambda: changed(build(), code)))
    whole, stage = deferred(build), deferred(build)
    with where():
        changed(whole, code), changed(stage, code)
    del stage.a
    assert_same(materialized(whole), expected)
    assert_same(materialized(stage), {"b.weight": expected["b.weight"]})


def test_a_later_write_does_not_hide_renumbering():
    model = deferred(lambda: holding(layers=nn.CellList([layer(), layer()])))
    model.layers = nn.CellList([model.layers[1]])
    with deferring():
        model.layers[0].weight.normal_()
    with pytest.warns(hyperinit.HyperinitWarning, match="renumbered"):
        materialized(model)


def test_a_filled_model_pickles_without_hyperinit():
    pickled = pickle.dumps(hyperinit.materialize(deferred(layers), seed=0))
    assert b"hyperinit" not in pickled
    assert type(pickle.loads(pickled).a._params) is OrderedDict


def test_a_filled_model_is_watched_no_longer():
    assert type(hyperinit.materialize(deferred(layers), seed=0).a._params) is OrderedDict


def test_copies_for_a_moving_average_leave_the_weights_unchanged():
    model = deferred(lambda: holding(dense=nn.Dense(4, 6)))
    model.ema = ParameterTuple(model.trainable_params()).clone("ema")
    expected = materialized(deferred(lambda: holding(dense=nn.Dense(4, 6))))["dense.weight"]
    hyperinit.materialize(model, seed=0)
    assert_same(model.dense.weight.asnumpy(), expected)
    assert_same(model.ema[0].asnumpy(), expected)


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_views_follow_a_loaded_weight(dtype):
    with deferring():
        cell = layer()
        cell.register_buffer("column", cell.weight.T[1], persistent=False)
        cell.line = cell.weight[1:].diagonal()
    hyperinit.load(cell, {"weight": STORED}, seed=0, dtype=dtype)
    assert_same(cell.column.asnumpy(), STORED[:, 1])
    assert_same(cell.line.asnumpy(), STORED[1:].diagonal())


def test_an_alias_of_a_replaced_parameter_keeps_the_old_values():
    with deferring():
        cell = layer(2)
        cell.alias = cell.weight.data
    with deferring():
        cell.weight.set_data(initializer("ones", (6, 4)))
    hyperinit.materialize(cell)
    assert (cell.alias.asnumpy() == 2 * cell.weight.asnumpy()).all()


def test_parameters_that_were_given_one_memory_share_it():
    model = hyperinit.materialize(
        deferred(changed, deferred(layers), "a.weight.set_data(b.weight)")
    )
    assert model.a.weight.data_ptr() == model.b.weight.data_ptr()


def test_a_block_that_is_left_by_an_exception_is_settled():
    with suppress(KeyError), deferring():
        table = mint.empty(3).fill_(2)
        stage = changed(layers(), TIES[0])
        raise KeyError
    del stage.a
    assert table.asnumpy().tolist() == [2, 2, 2]
    assert_same(materialized(stage)["b.weight"], materialized(deferred(layers))["a.weight"])


def test_a_copy_of_a_weight_keeps_the_initial_values():
    with deferring():
        cell = layer()
        cell.start = ops.deepcopy(cell.weight)
    hyperinit.load(cell, {"weight": STORED}, seed=0)
    assert_same(cell.start.asnumpy(), materialized(deferred(layer))["weight"])


def test_loaded_values_win_over_those_of_an_alias():
    with deferring():
        fused = ops.randn(12, 4)
        cell = holding(q=Parameter(fused[:6]), k=Parameter(fused[6:]), fused=fused)
        cell.same = Parameter(cell.q)
    with pytest.warns(hyperinit.HyperinitWarning, match="'same' was computed or copied from 'q'"):
        hyperinit.load(cell, {"q": STORED, "k": -STORED}, missing="init", seed=0)
    assert_same(cell.q.asnumpy(), STORED)
    assert_same(cell.k.asnumpy(), -STORED)


@pytest.mark.parametrize("kind", [Tensor, Parameter])
def test_a_real_tensor_takes_deferred_data(kind):
    cell, constant = holding(weight=kind(Tensor(STORED))), kind(Tensor(STORED))
    with deferring():
        cell.weight.data = initializer("normal", (6, 4)).init_data()
        constant.data = layer(2).weight
    assert (constant.asnumpy() == 2).all()
    hyperinit.materialize(cell, seed=0)
    assert_same(cell.weight.asnumpy(), materialized(deferred(layer))["weight"])

"""Each piece of tensor code must do to a deferred weight what MindSpore does to a real one."""

import copy  # noqa: F401

import mindspore
import numpy as np
import pytest
from mindspore import Parameter, Tensor, mint, nn, ops  # noqa: F401
from mindspore.common.initializer import Normal, initializer

import hyperinit
from hyperinit.core.recipes.kinds import is_portable
from hyperinit.platforms.mindspore.records import pending_recipe
from tests.platforms.mindspore.models import (
    assert_same,
    deferred,
    deferring,
    holding,
    layer,
    materialized,
    refused,
    weights,
)

RAMP = np.arange(24, dtype=np.float32).reshape(6, 4) / 7 - 1

PORTABLE = [
    "w.set_data(w * 0.5)",
    "w.set_data(2 * w - 1)",
    "w.set_data(1 - w)",
    "w.set_data(-w / 4)",
    "w.set_data(w * row)",
    "w.set_data(row * w)",
    "w.set_data(row + w)",
    "w.set_data(ops.mul(w, 3) + ops.add(w, w))",
    "w.set_data(mint.sub(w, row, alpha=2))",
    "w.set_data(w.clamp(-0.5, 0.25))",
    "w.set_data(w.clamp(min=0))",
    "w.set_data(ops.clip_by_value(w, -0.5, 0.25))",
    "w.set_data(Tensor(RAMP))",
    "w.set_data(Tensor(RAMP, mindspore.float16))",
    "w.set_data(initializer('ones', w.shape))",
    "w.set_data(initializer(2, w.shape, mindspore.int32))",
    "w.set_data(ops.zeros_like(w))",
    "w.set_data(w.T)",
    "w.set_data(w.reshape(4, -1).t())",
    "w.set_data(w.unsqueeze(0).transpose(0, 2).squeeze().flatten())",
    "w.set_data(ops.concat([w[3:], Tensor(RAMP), w[:3]]))",
    "w.set_data(mint.cat(w.chunk(2, 1)[::-1], -1))",
    "w.set_data(w.split(4)[1])",
    "w.set_data(w.narrow(1, 1, 2))",
    "w.set_data(w[0].broadcast_to((3, 4)))",
    "w.set_data(w.value())",
    "w.set_data(Tensor(w))",
    "w.assign_value(w * 2)",
    "w.data = w.data * 2",
    "w.data *= 2",
    "cell.weight = w * 2",
    "cell.weight *= 2",
    "cell.weight = Parameter(w * 2)",
    "cell.weight = Parameter(w.data)",
    "cell.weight = Parameter(w)",
    "cell.weight = w.clone()",
    "cell.weight = w.clone('ones')",
    "cell.weight = copy.deepcopy(w); w[0] = 9",
    "w[2] = 0",
    "w[-1, 1:3] = 5",
    "w[..., ::2] = Tensor([1.0, 2.0])",
    "w[1] = [1, 2, 3, 4]",
    "w[[0, 4]] = 0",
    "w[Tensor(3)] = 0",
    "w[0] *= 2",
    "w[0] = w[1]",
    "w[0][1] = 5",
    "w.data[1:3] = 1",
    "w.T[0] = 5",
    "w.T.reshape(-1)[0] = 5",
    "w.T.contiguous()[0] = 5",
    "w[1:].contiguous()[0] = 5",
    "w.set_data(ops.flatten(w.reshape(3, 2, 4)))",
    "w.data.view(24)[5] = 7",
    "alias = w.data; w[0] = 3; w.set_data(alias * 2)",
    "other = w * 2; w.set_data(other); other[0] = 1",
    "w.copy_(row)",
    "ops.assign(w, Tensor(RAMP))",
    "ops.assign_add(w, Tensor(RAMP))",
    "ops.assign_sub(w, w * 3)",
]
REPLAYED = [
    "w.set_data(w / ops.norm(w))",
    "w.set_data(w @ w.T)",
    "w.set_data(Tensor(RAMP).matmul(w.T))",
    "w.set_data(ops.L2Normalize(1)(w))",
    "w.set_data(ops.stack([w[0], row]))",
    "w.set_data(ops.where(w > 0, w, Tensor(RAMP)))",
    "w.set_data(w.abs() ** 2)",
    "w.set_data(w[[3, 1]])",
    "w.set_data(w[::-1])",
    "w.set_data(w.max(1, return_indices=True)[0])",
    "w.set_data(ops.tril(w))",
    "w.set_data(row.expand_as(w) * w)",
    "w.set_data(w[Tensor(RAMP) > 0])",
    "w.set_data(row[w.argmax(1)])",
    "w.set_data(row.index_select(0, w.argmax(1)))",
    "w.set_data(row.outer(w[0]))",
    "ops.slice(w, (1, 1), (2, 2))[0] = 1; w.set_data(w.abs())",
    "line = w.T.diagonal(); w[1] = 2; w.set_data(line)",
    "w[w > 0] = 0",
    "w[Tensor([1, 2])] = 4",
    "ops.ScatterUpdate()(w, Tensor([1]), row[None])",
]


def run(code, cell):
    row = Tensor([1.0, -2.0, 3.0, 0.5])
    exec(code, {**globals(), "cell": cell, "w": cell.weight, "row": row})
    return cell


@pytest.mark.parametrize("code", PORTABLE + REPLAYED)
def test_code_on_a_random_weight(code):
    drawn = materialized(deferred(layer, Normal(1)))["weight"]
    expected = weights(run(code, holding(weight=Parameter(Tensor(drawn)))))
    with deferring():
        cell = run(code, layer(Normal(1)))
    assert is_portable(pending_recipe(cell.weight)) == (code in PORTABLE)
    assert_same(materialized(cell), expected)


@pytest.mark.parametrize("code", [*PORTABLE, *REPLAYED, "w.set_data(w / 3)", "w.asnumpy()[1] = 2"])
def test_code_on_a_weight_without_randomness(code):
    expected = weights(run(code, holding(weight=Parameter(Tensor(RAMP.copy())))))
    with deferring():
        cell = run(code, holding(weight=Parameter(Tensor(RAMP))))
    assert_same(materialized(cell), expected)


@pytest.mark.parametrize(
    ("code", "same_as"),
    [
        ("w.mul_(2)", "w.set_data(w * 2)"),
        ("w.data.add_(row).div_(2).sub_(1)", "w.set_data((w + row) / 2 - 1)"),
        ("w.data[2].zero_()", "w[2] = 0"),
        ("w.chunk(3)[1].fill_(1.0)", "w[2:4] = 1"),
        ("w.unbind(1)[1].fill_(Tensor(2.0))", "w[:, 1] = 2"),
        ("w.clamp_(-1, 1)", "w.set_data(w.clamp(-1, 1))"),
        ("w.data.normal_(1, 2)", "w.set_data(initializer(Normal(2, 1), w.shape))"),
        ("w.uniform_(-0.07, 0.07)", "w.set_data(initializer('uniform', w.shape))"),
        ("w.set_data(ops.randn(6, 4))", "pass"),
        ("w.set_data(mint.randn(6, 4))", "pass"),
        ("w.set_data(mint.normal(0.0, 1.0, (6, 4)))", "pass"),
        ("w.set_data(mint.empty(6, 4).normal_())", "pass"),
        ("w.set_data(ops.normal((6, 4), 1.0, 2.0))", "w.set_data(w * 2 + 1)"),
        ("w.set_data(mint.randn_like(w))", "pass"),
        (
            "w.set_data(mint.normal(row + w * 0, 2.0))",
            "w.set_data(mint.randn_like(w) * 2 + (row + w * 0))",
        ),
        ("w.set_data(mint.rand_like(Tensor(RAMP)))", "w.uniform_()"),
        ("w.set_data(ops.rand(6, 4))", "w.uniform_()"),
        ("w.set_data(mint.rand((6, 4)))", "w.uniform_()"),
    ],
)
def test_code_that_the_cpu_build_cannot_check(code, same_as):
    """It has no kernel for these, or draws its own bits."""
    with deferring():
        cell, twin = run(code, layer(Normal(1))), run(same_as, layer(Normal(1)))
    assert_same(materialized(cell), materialized(twin))


@pytest.mark.parametrize(
    "code",
    [
        "w.random_()",
        "w[0].broadcast_to((2, 4))[0] = 1",
        "w[0].add_(w)",
    ],
)
def test_a_write_that_cannot_be_recorded_is_refused(code):
    with deferring(), refused("cannot be recorded"):
        run(code, layer())


@pytest.mark.parametrize(
    "code",
    [
        "w[0] = 0",
        "w.data[0] = 0",
        "w.data.mul_(2)",
        "w.set_data(initializer('ones', w.shape))",
        "w.set_data(initializer('normal', w.shape))",
        "ops.assign(w, Tensor(RAMP))",
    ],
)
def test_a_write_outside_any_block_is_refused_until_it_is_repeated_inside(code):
    cell = run(code, deferred(layer))
    with pytest.raises(hyperinit.HyperinitError, match=r"'weight' was written outside"):
        hyperinit.materialize(cell, seed=0)
    with deferring():
        cell.weight.set_data(initializer("normal", (6, 4)))
    assert_same(materialized(cell), materialized(deferred(layer)))


@pytest.mark.parametrize("code", ["w.set_data(Tensor(RAMP))", "w.data = Tensor(RAMP)"])
def test_real_values_outside_any_block_make_the_weight_real(code):
    assert_same(weights(run(code, deferred(layer)))["weight"], RAMP)


def test_a_replacement_that_brings_no_new_draw_needs_no_block():
    cell = run("w.set_data(w.T * 2); w.set_dtype(mindspore.float16)", deferred(layer))
    expected = materialized(deferred(layer))["weight"].T * 2
    assert_same(materialized(cell)["weight"], expected.astype(np.float16))


def test_a_block_that_is_entered_again_keeps_the_owner_of_a_tie():
    def stage(delete):
        with deferring():
            model = holding(first=nn.Dense(4, 6), second=nn.Dense(4, 6))
            model.second.weight = model.first.weight
        with deferring():
            model.second.weight.data.normal_()
        if delete:
            del model.first
        return materialized(model)["second.weight"]

    assert_same(stage(delete=True), stage(delete=False))
    assert stage(delete=True).std() > 0.6


def test_a_random_value_that_is_read_is_fixed_with_a_warning():
    with deferring():
        cell = layer()
        with pytest.warns(hyperinit.HyperinitWarning, match="random value"):
            seen = cell.weight[1, 2].item()
        assert float(cell.weight[1, 2]) == seen
    assert materialized(cell, seed=5)["weight"][1, 2] == seen


def test_a_padding_row_written_through_numpy():
    with deferring():
        cell = layer()
        with pytest.warns(hyperinit.HyperinitWarning, match="random value"):
            array = cell.weight.asnumpy()
        array[2] = 0
    assert_same(materialized(cell)["weight"], array)
    with pytest.raises(ValueError, match="read-only"):
        array[3] = 0


def test_a_real_tensor_takes_deferred_values_at_once():
    real = Tensor(np.zeros((6, 4), np.float32))
    with deferring():
        real[0] = layer(2).weight[0]
        assert_same(real.asnumpy()[:2, 0], np.array([2, 0], np.float32))
        real.copy_(layer(3).weight)
    assert (real.asnumpy() == 3).all()


def test_a_forward_pass_in_a_constructor_is_recorded():
    inputs = Tensor(RAMP)
    with deferring():
        model = holding(dense=nn.Dense(4, 3))
        model.register_buffer("outputs", model.dense(inputs))
    hyperinit.materialize(model, seed=0)
    assert_same(model.outputs.asnumpy(), model.dense(inputs).asnumpy())


def test_casts_in_a_block_round_once():
    with deferring():
        cell = holding(weight=Parameter(layer().weight.astype(mindspore.float16)))
    expected = materialized(deferred(layer))["weight"].astype(np.float16)
    assert_same(materialized(cell)["weight"], expected)

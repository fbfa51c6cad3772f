import keras
import numpy as np
import pytest
import torch
from keras import initializers, layers

import hyperinit

TOKENS = np.arange(24).reshape(4, 6) % 10


def functional():
    tokens = keras.Input((6,), dtype="int32")
    hidden = layers.Embedding(10, 8)(tokens)
    hidden = layers.MultiHeadAttention(2, 4)(hidden, hidden)
    hidden = layers.Dropout(0.1)(layers.BatchNormalization()(hidden))
    return keras.Model(tokens, layers.Dense(1)(layers.LSTM(4)(hidden)))


def materialized(build, **options):
    with hyperinit.init_empty_weights(**options):
        model = build()
    assert all(weight.value.is_meta for weight in model.trainable_weights)
    return hyperinit.materialize(model, seed=0)


@pytest.mark.parametrize("include_buffers", [False, True])
def test_a_model_trains_though_pytorchs_block_was_open_too(include_buffers):
    model = materialized(functional, include_buffers=include_buffers)
    before = model.get_weights()
    np.testing.assert_equal(before, materialized(functional, backend="keras").get_weights())
    assert {id(each) for each in model.parameters()} == {id(v.value) for v in model.variables}

    model.compile("sgd", "mse")
    losses = model.fit(TOKENS, np.ones(4), epochs=8, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    assert (model.get_weights()[0] != before[0]).any()


def test_one_block_defers_models_of_both_frameworks():
    with hyperinit.init_empty_weights():
        ours = keras.Sequential([keras.Input((4,)), layers.Dense(6)])
        theirs = torch.nn.Linear(4, 6)
    inputs = torch.ones(1, 4)
    for model in (ours, theirs):
        assert all(parameter.is_meta for parameter in model.parameters())
        assert hyperinit.materialize(model, seed=0)(inputs).isfinite().all()


def test_other_tensors_are_real_and_right_though_pytorchs_block_was_open_too():
    with hyperinit.init_empty_weights():
        layer = keras.Layer()
        layer.table = keras.ops.ones((512, 512)) * 2
        layer.counts = keras.Variable("ones", (512, 512), trainable=False)
        layer.copied = keras.Variable(keras.ops.full((512, 512), 3.0))
    for tensor, value in [(layer.table, 2), (layer.counts.value, 1), (layer.copied.value, 3)]:
        assert (tensor == value).all()


def test_weights_are_named_by_structure():
    with hyperinit.init_empty_weights():
        model = keras.Sequential([keras.Input((2,)), layers.Dense(2), layers.Dense(2)])
    names = []
    hyperinit.materialize(model, seed=0, rename=lambda name: names.append(name) or name)
    assert names == [f"layers.{n}.{leaf}" for n in (0, 1) for leaf in ("kernel", "bias")]


class Doubled(initializers.RandomNormal):
    def __call__(self, shape, dtype=None):
        return 2 * super().__call__(shape, dtype)


@pytest.mark.parametrize(
    "initializer",
    [
        "he_normal",
        "lecun_uniform",
        "identity",
        initializers.VarianceScaling(2, "fan_out", "untruncated_normal"),
        Doubled(),
    ],
)
def test_initialisers_have_kerass_own_spread(initializer):
    def build():
        dense = layers.Dense(512, kernel_initializer=initializer)
        return keras.Sequential([keras.Input((128,)), dense])

    keras.utils.set_random_seed(0)
    ours, plain = (model.get_weights()[0] for model in (materialized(build), build()))
    quantiles = [np.quantile(np.abs(each), [0.5, 0.9, 0.99]) for each in (ours, plain)]
    np.testing.assert_allclose(*quantiles, rtol=0.04)
    assert ours.std() == pytest.approx(plain.std(), rel=0.02)


@pytest.mark.parametrize("backend", [None, "keras"])
def test_an_assignment_to_a_deferred_weight_is_not_lost_silently(backend):
    with hyperinit.init_empty_weights(backend=backend):
        model = keras.Sequential([keras.Input((2,)), layers.Dense(2)])
        model.layers[0].bias.assign([1.0, 2.0])
    with pytest.raises(hyperinit.HyperinitError, match=r"layers\.0\.bias.*assigned"):
        hyperinit.materialize(model, seed=0)


@pytest.mark.parametrize("backend", [None, "keras"])
@pytest.mark.parametrize(
    "compute",
    [
        lambda layer: layer(np.ones((1, 2))),
        lambda layer: keras.ops.sum(layer.kernel[0]),
        lambda layer: keras.ops.sum(layer.kernel.value.T),
    ],
    ids=["call", "slice", "view"],
)
def test_computing_with_a_deferred_weight_is_refused(backend, compute):
    with hyperinit.init_empty_weights(backend=backend):
        layer = keras.Sequential([keras.Input((2,)), layers.Dense(2)]).layers[0]
        with pytest.raises(hyperinit.HyperinitError, match="deferred"):
            compute(layer)
    with pytest.raises(hyperinit.HyperinitError, match="deferred"):
        compute(layer)
    assert compute(hyperinit.materialize(layer, seed=0)).isfinite().all()

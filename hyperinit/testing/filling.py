"""Tests of `materialize` in one process: values, names, seeds, dtypes and interruption."""

from __future__ import annotations

import hashlib
import math
from typing import Any

import numpy as np
import pytest

import hyperinit
from hyperinit.core.dtypes import BFLOAT16, Array
from hyperinit.testing import promises
from hyperinit.testing.framework import (
    INITIALIZERS,
    TABLE,
    Framework,
    assert_same,
    assert_same_weights,
)

# The start of the SHA-256 of each 12 x 10 "<initialiser>.weight", with the seed 7.
GOLDEN = {
    "uniform": "027524afceeed76dca609f66be26738b",
    "normal": "52490aa3789e679792d66f83aaf77d7d",
    "truncated_normal": "0ff86b732176402bf3bf5cdab0c84203",
}


def assert_same_distribution(first: Array, second: Array, what: str) -> None:
    """Kolmogorov and Smirnov's test, which wrongly fails once in a billion times."""
    a, b = np.sort(first, axis=None), np.sort(second, axis=None)
    points = np.concatenate([a, b])
    gap = np.abs(
        a.searchsorted(points, "right") / a.size - b.searchsorted(points, "right") / b.size
    )
    limit = math.sqrt(math.log(2e9) / 2 * (1 / a.size + 1 / b.size))
    assert gap.max() < limit, f"{what} is not distributed as in plain construction."


class FillingTests(Framework):
    @pytest.mark.parametrize("initializer", INITIALIZERS)
    @promises.FIDELITY
    def test_values_are_distributed_as_in_plain_construction(self, initializer: str) -> None:
        shape = (512, 128)
        self.seed(1)
        plain = self._weights(self._layer(shape, initializer))["weight"]
        ours = self._materialized(self._deferred_layer(shape, initializer))["weight"]
        assert (ours.shape, ours.dtype.name) == (shape, "float32")
        assert_same_distribution(ours, plain, initializer)

    @promises.FIDELITY
    def test_a_linear_layer_is_distributed_as_in_plain_construction(self) -> None:
        self.seed(1)
        plain = self._weights(self.linear(64, 1024))
        with self._deferring():
            layer = self.linear(64, 1024)
        assert self._deferred_names(layer) == set(plain)
        for name, values in self._materialized(layer).items():
            assert_same_distribution(values, plain[name], name)

    @promises.FIDELITY
    def test_an_orthogonal_matrix_is_orthogonal(self) -> None:
        weight = self._materialized(self._deferred_layer((12, 5), "orthogonal"))["weight"]
        np.testing.assert_allclose(weight.T @ weight, np.eye(5), atol=1e-5)

    @pytest.mark.parametrize("include_buffers", [False, True])
    @promises.FIDELITY
    def test_tensors_without_randomness_equal_plain_constructions(
        self, include_buffers: bool
    ) -> None:
        with self._deferring(include_buffers):
            norm = self.batch_norm(4)
        assert_same_weights(self._materialized(norm), self._weights(self.batch_norm(4)))

    @promises.SEEDS
    def test_golden_bits(self) -> None:
        weights = self._materialized(self._deferred_network(), seed=7)
        stored = {name: weights[f"{name}.weight"].astype("<f4").tobytes() for name in GOLDEN}
        assert {name: hashlib.sha256(stored[name]).hexdigest()[:32] for name in GOLDEN} == GOLDEN

    @promises.FIDELITY
    def test_the_framework_computes_with_the_installed_values(self) -> None:
        with self._deferring():
            layer = self.linear(4, 6)
        bias, weight = sorted(self._materialized(layer).values(), key=np.ndim)
        inputs = np.arange(8, dtype=np.float32).reshape(2, 4)
        expected = inputs @ (weight if weight.shape == (4, 6) else weight.T) + bias
        for _ in range(2):  # Some frameworks run their own initialisers at the first call.
            outputs = self._values(self.forward(layer, inputs))
            np.testing.assert_allclose(outputs, expected, atol=1e-5)

    @promises.SEEDS
    def test_values_depend_on_seed_and_name_but_not_on_order(self) -> None:
        def weights(seed: int, *names: str) -> dict[str, Array]:
            with self._deferring():
                model = self._holding(**{name: self._layer() for name in names})
            return self._materialized(model, seed)

        reference = weights(0, "a", "b")
        assert_same_weights(weights(0, "b", "a"), reference)
        assert_same(weights(0, "b")["b.weight"], reference["b.weight"])
        assert (reference["a.weight"] != reference["b.weight"]).all()
        assert (weights(1, "a", "b")["a.weight"] != reference["a.weight"]).all()

    @promises.SEEDS
    def test_without_a_seed_the_frameworks_generator_decides(self) -> None:
        def weights(seed: int) -> dict[str, Array]:
            self.seed(seed)
            return self._materialized(self._deferred_network(), seed=None)

        first = weights(1)
        assert_same_weights(weights(1), first)
        assert (weights(2)["normal.weight"] != first["normal.weight"]).all()

    @promises.SEEDS
    def test_with_a_seed_no_global_generator_changes(self) -> None:
        model = self._deferred_network()
        self.seed(1)
        expected = self._weights(self._layer())
        self.seed(1)
        self._materialized(model)
        assert_same_weights(self._weights(self._layer()), expected)

        np.random.seed(1)
        following = np.random.random()
        model = self._deferred_network()
        np.random.seed(1)
        self._materialized(model)
        assert np.random.random() == following

    @promises.SAFETY
    def test_real_tensors_keep_their_values(self) -> None:
        real = self._layer()
        before = self._values(real.weight)
        model = self._holding(real=real, deferred=self._deferred_layer())
        weights = self._materialized(model)
        assert_same(weights["real.weight"], before)
        assert_same_weights(self._materialized(model, seed=1), weights)

    @promises.SEEDS
    def test_rename_gives_the_name_in_the_whole_model(self) -> None:
        with self._deferring():
            whole = self._holding(early=self._layer(), late=self._layer())
        expected = self._materialized(whole)["late.weight"]
        for rename in ({"early": "late"}, lambda name: name.replace("early", "late")):
            with self._deferring():
                stage = self._holding(early=self._layer())
            assert_same(self._materialized(stage, rename=rename)["early.weight"], expected)

    @promises.SEEDS
    def test_a_tied_tensor_keeps_its_values_when_its_first_holder_is_deleted(self) -> None:
        expected = self._materialized(self._deferred_tied_pair())["second.weight"]
        stage = self._deferred_tied_pair()
        del stage.first
        assert_same_weights(self._materialized(stage), {"second.weight": expected})

    @pytest.mark.parametrize("include_buffers", [False, True])
    @promises.DTYPES
    def test_dtype_rounds_parameters_once_and_leaves_buffers(self, include_buffers: bool) -> None:
        exact = self._materialized(self._deferred_network())
        model = self._deferred_network(include_buffers=include_buffers)
        expected = {name: values.astype(np.float16) for name, values in exact.items()}
        assert_same_weights(
            self._materialized(model, dtype="float16"), {**expected, "table": TABLE}
        )

    @promises.DTYPES
    def test_bfloat16_is_float32_rounded_to_nearest_even(self) -> None:
        exact = self._materialized(self._deferred_layer())["weight"]
        layer = hyperinit.materialize(self._deferred_layer(), seed=0, dtype="bfloat16")
        assert hyperinit.spec_of(layer.weight).dtype == BFLOAT16
        assert_same(self._adapter.read(layer.weight), exact.astype(BFLOAT16))

    @pytest.mark.parametrize("seed", [0, None])
    @promises.SAFETY
    def test_an_interrupted_call_can_be_repeated(
        self, seed: int | None, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        self.seed(1)
        expected = self._materialized(self._deferred_network(), seed)
        install, allowed = self._adapter.install, iter(range(3))

        def install_three(*arguments: Any) -> None:
            if next(allowed, None) is None:
                raise KeyboardInterrupt
            install(*arguments)

        self.seed(1)
        model = self._deferred_network()
        with monkeypatch.context() as patch:
            patch.setitem(vars(self._adapter), "install", install_three)
            with pytest.raises(KeyboardInterrupt):
                hyperinit.materialize(model, seed=seed)
        assert len(self._deferred_names(model)) == len(INITIALIZERS) - 3
        assert_same_weights(self._materialized(model, seed), expected)

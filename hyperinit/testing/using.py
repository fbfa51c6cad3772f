"""Tests of code that uses a deferred tensor. A backend may refuse, but must not be wrong."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import pytest

from hyperinit.core.dtypes import Array
from hyperinit.testing import promises
from hyperinit.testing.framework import Framework, assert_same

WRITTEN = np.arange(24, dtype=np.float32).reshape(6, 4)

in_and_after_a_block = pytest.mark.parametrize("when", ["inside", "after"])


def unless_refused(compute: Callable[[], Array]) -> Array | None:
    """Any error counts: outside a block, it is often the framework's own."""
    try:
        return compute()
    except Exception:
        return None


class UsingTests(Framework):
    # Each test first makes its calls on real tensors, so that a slip in them is no refusal.

    @in_and_after_a_block
    @promises.WRITES
    def test_a_write_is_kept_or_refused(self, when: str) -> None:
        self.assign((real := self._layer()).weight, WRITTEN)
        assert_same(self._values(real.weight), WRITTEN, "assign() on a real parameter")

        def write() -> Array:
            with self._deferring():
                layer = self._layer()
                if when == "inside":
                    self.assign(layer.weight, WRITTEN)
            if when == "after":
                self.assign(layer.weight, WRITTEN)
            return self._materialized(layer)["weight"]

        if (values := unless_refused(write)) is not None:
            assert_same(values, WRITTEN, "The write was lost.")

    @in_and_after_a_block
    @promises.NO_GARBAGE
    def test_arithmetic_is_right_or_refused(self, when: str) -> None:
        expected = np.full((6, 4), 0.75, np.float32)
        real = self._layer(initializer="constant")
        assert_same(self._values(self.multiply(real.weight, 3)), expected, "multiply()")

        def product() -> Array:
            layer = self._deferred_layer(initializer="constant")
            with self._deferring() if when == "inside" else nullcontext():
                return self._values(self.multiply(layer.weight, 3))

        if (values := unless_refused(product)) is not None:
            assert_same(values, expected, "The product came from unfilled memory.")

    @promises.NO_GARBAGE
    def test_a_deferred_layer_gives_no_output(self) -> None:
        self.multiply(self._layer().weight, 1)  # Backends from before this test lack the method.
        inputs = np.ones((2, 4), np.float32)
        self._values(self.forward(self.linear(4, 6), inputs))
        with self._deferring():
            layer = self.linear(4, 6)
        outputs = unless_refused(lambda: self._values(self.forward(layer, inputs)))
        assert outputs is None or not outputs.size, f"Weights that do not exist gave {outputs}."

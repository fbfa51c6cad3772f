"""What the suite must be told about a framework, and the models that it builds from that."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import numpy as np
import pytest

import hyperinit
from hyperinit.core.dtypes import Array
from hyperinit.core.filling.backend import Backend, TensorInfo
from hyperinit.core.layout.boxes import Shape
from hyperinit.plugins import choice

PORTABLE = ("constant", "uniform", "normal", "truncated_normal", "xavier_uniform")
INITIALIZERS = (*PORTABLE, "orthogonal")
TABLE = np.array([1, 0.1, 0.01, 0.001], np.float32)


class Framework:
    # Not an ABC: pytest would silently skip a subclass that forgot a method.

    backend: ClassVar[str]
    """The name under which the backend is registered."""

    limits: ClassVar[Mapping[str, str]] = {}
    """Tests that the framework makes impossible, each with the reason. They must fail."""

    def model(self) -> Any:
        """An empty model. The suite assigns layers and parameters to its attributes."""
        raise NotImplementedError

    def parameter(self, shape: Shape, initializer: str) -> Any:
        """A float32 parameter, filled by the framework's own initialiser.

        ``initializer`` is ``"constant"`` (0.25), ``"uniform"`` (from -1 to 3), ``"normal"`` (mean
        1, std 2), ``"truncated_normal"`` (mean 1, std 0.5, from 0 to 2), ``"xavier_uniform"`` or
        ``"orthogonal"``.
        """
        raise NotImplementedError

    def add_buffer(self, model: Any, name: str, values: Array) -> None:
        """Give the model a tensor with these values that is saved but not trained."""
        raise NotImplementedError

    def linear(self, inputs: int, outputs: int) -> Any:
        """The framework's own fully connected layer, with a bias."""
        raise NotImplementedError

    def batch_norm(self, features: int) -> Any:
        """The framework's own batch normalisation."""
        raise NotImplementedError

    def forward(self, layer: Any, inputs: Array) -> Any:
        """Call a layer, and return the tensor that it gives."""
        raise NotImplementedError

    def to_numpy(self, tensor: Any) -> Array:
        """A real tensor's values. The suite calls this for float32 and float16 only."""
        raise NotImplementedError

    def seed(self, seed: int) -> None:
        """Seed the framework's global generator."""
        raise NotImplementedError

    def assign(self, tensor: Any, values: Array) -> None:
        """Overwrite a parameter, as a model's code would. Without this, writes go untested."""
        pytest.skip("Define assign() to test that no write to a deferred tensor is lost.")

    def multiply(self, tensor: Any, factor: float) -> Any:
        """A new tensor. Without this, computing with a deferred tensor goes untested."""
        pytest.skip("Define multiply() to test that nothing computes on unfilled memory.")

    @property
    def _adapter(self) -> Backend:
        return choice.named(self.backend).adapter()

    def _deferring(self, include_buffers: bool = False) -> AbstractContextManager[None]:
        return hyperinit.init_empty_weights(include_buffers, backend=self.backend)

    def _holding(self, **members: Any) -> Any:
        model = self.model()
        for name, member in members.items():
            setattr(model, name, member)
        return model

    def _layer(self, shape: Shape = (6, 4), initializer: str = "normal") -> Any:
        return self._holding(weight=self.parameter(shape, initializer))

    def _deferred_layer(self, shape: Shape = (6, 4), initializer: str = "normal") -> Any:
        with self._deferring():
            return self._layer(shape, initializer)

    def _deferred_network(self, shape: Shape = (12, 10), include_buffers: bool = False) -> Any:
        """A layer for each initialiser, and a buffer."""
        with self._deferring(include_buffers):
            model = self._holding(**{name: self._layer(shape, name) for name in INITIALIZERS})
            self.add_buffer(model, "table", TABLE.copy())
        return model

    def _deferred_tied_pair(self) -> Any:
        with self._deferring():
            first = self._layer()
            return self._holding(first=first, second=self._holding(weight=first.weight))

    def _infos(self, model: Any) -> dict[str, TensorInfo]:
        return {info.name: info for info in self._adapter.describe(model)}

    def _deferred_names(self, model: Any) -> set[str]:
        return {name for name, info in self._infos(model).items() if info.recipe is not None}

    def _values(self, tensor: Any) -> Array:
        return np.array(self.to_numpy(tensor))

    def _weights(self, model: Any) -> dict[str, Array]:
        infos = self._infos(model)
        assert not self._deferred_names(model), "Some tensors are still deferred."
        return {name: self._values(info.tensor) for name, info in infos.items()}

    def _materialized(self, model: Any, seed: int | None = 0, **options: Any) -> dict[str, Array]:
        return self._weights(hyperinit.materialize(model, seed=seed, **options))


def assert_same(actual: Array, expected: Array, what: str = "") -> None:
    np.testing.assert_array_equal(actual, expected, err_msg=what, strict=True)


def assert_same_weights(actual: Mapping[str, Array], expected: Mapping[str, Array]) -> None:
    assert set(actual) == set(expected), f"The names are {list(actual)}, not {list(expected)}."
    for name, values in expected.items():
        assert_same(actual[name], values, name)

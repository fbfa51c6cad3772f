"""Tests of the blocks: what they defer, how they nest, and what they leave behind."""

from __future__ import annotations

import copy
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import pytest

import hyperinit
from hyperinit.plugins import choice
from hyperinit.testing import patches, promises
from hyperinit.testing.framework import TABLE, Framework, assert_same, assert_same_weights


class DeferringTests(Framework):
    def _builds_real_layers(self) -> bool:
        layer = self._layer((2, 2), "constant")
        return not self._deferred_names(layer) and bool((self._values(layer.weight) == 0.25).all())

    @promises.DEFERRING
    def test_it_owns_its_models_and_tensors(self) -> None:
        assert choice.owner_of(self.model(), "model").name == self.backend
        assert choice.owner_of(self.parameter((2, 2), "normal"), "tensor").name == self.backend

    @promises.DEFERRING
    def test_deferring_allocates_no_weights(self) -> None:
        petabyte = (1 << 24, 1 << 24)
        layer = self._deferred_layer(petabyte)
        assert self._deferred_names(layer) == {"weight"}
        spec = hyperinit.spec_of(layer.weight)
        assert (spec.shape, spec.dtype.name, spec.mesh) == (petabyte, "float32", None)

    @promises.DEFERRING
    def test_an_imported_framework_needs_no_backend_argument(
        self, monkeypatch: pytest.MonkeyPatch
    ) -> None:
        monkeypatch.delenv("HYPERINIT_BACKEND", raising=False)
        expected = self._materialized(self._deferred_layer())
        with hyperinit.init_empty_weights():
            layer = self._layer()
        assert_same_weights(self._materialized(layer), expected)

    @promises.BLOCKS
    def test_a_block_is_also_a_decorator(self) -> None:
        build = hyperinit.init_empty_weights(backend=self.backend)(self._layer)
        assert self._deferred_names(build()) == self._deferred_names(build()) == {"weight"}
        assert self._builds_real_layers()

    @promises.BLOCKS
    def test_a_real_device_gives_plain_constructions_values(self) -> None:
        self.seed(1)
        plain = self._weights(self.linear(4, 6))
        self.seed(1)
        with hyperinit.init_on_device("cpu", backend=self.backend):
            layer = self.linear(4, 6)
        assert_same_weights(self._weights(layer), plain)

    @promises.BLOCKS
    def test_an_absent_device_is_refused_on_entry(self) -> None:
        block = hyperinit.init_on_device("gpu:99", backend=self.backend)
        with pytest.raises(hyperinit.HyperinitError, match="cpu"), block:
            pass

    @promises.BLOCKS
    def test_the_innermost_block_wins(self) -> None:
        with self._deferring():
            with hyperinit.init_on_device("cpu", backend=self.backend):
                real = self._layer(initializer="constant")
                innermost = self._deferred_layer()
            after = self._layer()
        assert_same(self._weights(real)["weight"], np.full((6, 4), 0.25, np.float32))
        assert self._deferred_names(innermost) == self._deferred_names(after) == {"weight"}
        assert_same_weights(self._materialized(innermost), self._materialized(after))
        assert self._builds_real_layers()

    @promises.BLOCKS
    def test_a_block_affects_its_own_thread_only(self) -> None:
        with ThreadPoolExecutor(1) as other, self._deferring():
            assert other.submit(self._builds_real_layers).result()

    @promises.BLOCKS
    def test_blocks_of_two_threads_may_end_in_any_order(self) -> None:
        with ThreadPoolExecutor(1) as other:
            theirs = ExitStack()
            try:
                with self._deferring():
                    other.submit(theirs.enter_context, self._deferring()).result()
                layer = other.submit(self._layer).result()
                assert self._builds_real_layers()
            finally:
                other.submit(theirs.close).result()
            assert other.submit(self._builds_real_layers).result()
        assert self._deferred_names(layer) == {"weight"}
        assert_same_weights(self._materialized(layer), self._materialized(self._deferred_layer()))

    @promises.BLOCKS
    def test_an_exception_ends_the_block(self) -> None:
        def fail() -> None:
            with self._deferring():
                self._layer()
                raise ZeroDivisionError

        with pytest.raises(ZeroDivisionError):
            fail()
        assert self._builds_real_layers()

    @promises.BLOCKS
    def test_no_patch_is_left_installed(self) -> None:
        framework = choice.named(self.backend).registration.modules
        self._materialized(self._deferred_network())  # Frameworks patch themselves on first use.
        before = patches.attributes_of(framework)
        self._deferred_network(include_buffers=True)
        with hyperinit.init_on_device("cpu", backend=self.backend):
            self._layer()
        after = patches.attributes_of(framework)
        assert patches.replaced_code(before, after) == []

        adapter = type(self._adapter).__module__
        if adapter not in framework:
            package = adapter.rpartition(".")[0] or adapter
            assert patches.defined_in([package, "hyperinit"], after) == []

    @promises.IDENTITY
    def test_ties_survive(self) -> None:
        with self._deferring():
            model = self._holding(first=self._layer(), second=self._layer())
            model.second.weight = model.first.weight
        assert model.first.weight is model.second.weight
        weights = self._materialized(model)
        assert model.first.weight is model.second.weight
        assert_same(weights["second.weight"], weights["first.weight"])

    @promises.IDENTITY
    def test_parameters_keep_their_identity_and_attributes(self) -> None:
        with self._deferring():
            weight = self.parameter((6, 4), "normal")
            with suppress(AttributeError):  # Not every framework's tensors take attributes.
                weight.tag = "x"
            tag = getattr(weight, "tag", None)
            layer = self._holding(weight=weight)
        assert hyperinit.materialize(layer, seed=0) is layer
        assert layer.weight is weight
        assert getattr(weight, "tag", None) == tag
        assert type(weight) is type(self.parameter((6, 4), "normal"))

    @promises.DEFERRING
    def test_buffers_are_real_unless_included(self) -> None:
        model = self._deferred_network()
        assert "table" not in self._deferred_names(model)
        assert_same(self._values(model.table), TABLE)

    @promises.DEFERRING
    def test_included_buffers_get_their_values_back(self) -> None:
        model = self._deferred_network(include_buffers=True)
        assert "table" in self._deferred_names(model)
        assert_same(self._materialized(model)["table"], TABLE)

    @pytest.mark.parametrize("include_buffers", [False, True])
    @promises.DEFERRING
    def test_running_statistics_are_buffers(self, include_buffers: bool) -> None:
        with self._deferring(include_buffers):
            norm = self.batch_norm(4)
        infos = self._infos(norm)
        parameters = {name for name, info in infos.items() if info.kind == "parameter"}
        assert len(parameters) == 2
        assert len(infos) >= 4
        assert self._deferred_names(norm) == (set(infos) if include_buffers else parameters)

    @promises.IDENTITY
    def test_a_deep_copy_keeps_its_recipes(self) -> None:
        model = self._deferred_network()
        twin = copy.deepcopy(model)
        assert_same_weights(self._materialized(twin), self._materialized(model))

    @promises.IDENTITY
    def test_layers_made_as_deep_copies_start_equal(self) -> None:
        with self._deferring():
            layer = self._layer()
            model = self._holding(first=layer, second=copy.deepcopy(layer))
        weights = self._materialized(model)
        assert model.first.weight is not model.second.weight
        assert_same(weights["second.weight"], weights["first.weight"])

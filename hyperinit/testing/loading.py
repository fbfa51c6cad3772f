"""Tests of `load`, as far as it depends on the backend."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import hyperinit
from hyperinit import Mesh, Shard, ShardPlan
from hyperinit.core.dtypes import Array
from hyperinit.testing import promises
from hyperinit.testing.framework import Framework, assert_same, assert_same_weights

STORED = np.arange(24, dtype=np.float32).reshape(6, 4)


def write_safetensors(path: Path, weight: Array) -> None:
    entry = {"dtype": "F32", "shape": weight.shape, "data_offsets": [0, weight.nbytes]}
    header = json.dumps({"weight": entry}).encode().ljust(120)
    path.write_bytes(len(header).to_bytes(8, "little") + header + weight.tobytes())


class LoadingTests(Framework):
    def _loaded(self, model: Any, checkpoint: Any, **options: Any) -> dict[str, Array]:
        hyperinit.load(model, checkpoint, saved_by=self.backend, **options)
        return self._weights(model)

    @pytest.mark.parametrize("include_buffers", [False, True])
    @promises.LOADING
    def test_a_deferred_model_loads_the_frameworks_own_tensors(self, include_buffers: bool) -> None:
        def build() -> Any:
            return self._holding(linear=self.linear(4, 4), norm=self.batch_norm(4))

        saved = build()
        with self._deferring(include_buffers):
            model = build()
        hyperinit.load(model, {name: info.tensor for name, info in self._infos(saved).items()})
        assert_same_weights(self._weights(model), self._weights(saved))

    @promises.LOADING
    def test_a_real_model_is_written_in_place(self) -> None:
        saved, layer = self.linear(4, 6), self.linear(4, 6)
        inputs = np.ones((2, 4), np.float32)
        self.forward(layer, inputs)
        tensors = {name: info.tensor for name, info in self._infos(layer).items()}
        self._loaded(layer, self._weights(saved))
        assert all(info.tensor is tensors[name] for name, info in self._infos(layer).items())
        outputs = [self._values(self.forward(each, inputs)) for each in (layer, saved)]
        np.testing.assert_allclose(outputs[0], outputs[1], atol=1e-6)

    @promises.LOADING
    def test_a_deferred_tensor_has_no_values_to_load_from(self) -> None:
        checkpoint = {"weight": self._deferred_layer().weight}
        with pytest.raises(hyperinit.HyperinitError):
            hyperinit.load(self._layer(), checkpoint)

    @promises.LOADING
    def test_the_model_owns_what_it_loaded(self) -> None:
        for layer in (self._layer(), self._deferred_layer()):
            stored = STORED.copy()
            self._loaded(layer, {"weight": stored})
            stored[...] = 0
            assert_same(self._values(layer.weight), STORED)

    @promises.LOADING
    def test_a_mapped_file_is_never_written(self, tmp_path: Path) -> None:
        path = tmp_path / "model.safetensors"
        write_safetensors(path, STORED)
        written = path.read_bytes()
        layer = self._deferred_layer()
        assert_same(self._loaded(layer, path, mmap=True)["weight"], STORED)
        assert_same(self._loaded(layer, {"weight": STORED}, mode="add")["weight"], 2 * STORED)
        assert path.read_bytes() == written

    @promises.LOADING
    def test_each_rank_loads_its_shard_in_the_dtype_asked_for(self) -> None:
        for rank, rows in enumerate([STORED[:2], STORED[2:4], STORED[4:], STORED[:0]]):
            plan = ShardPlan(Mesh(tp=4), {"weight": Shard(0)}, rank)
            layer = self._deferred_layer()
            shard = self._loaded(layer, {"weight": STORED}, plan=plan, dtype="float16")["weight"]
            assert_same(shard, rows.astype(np.float16))

    @pytest.mark.parametrize("name", ["first.weight", "second.weight"])
    @promises.LOADING
    def test_any_name_of_a_tied_tensor_is_enough(self, name: str) -> None:
        model = self._deferred_tied_pair()
        weights = self._loaded(model, {name: STORED})
        assert model.first.weight is model.second.weight
        assert_same_weights(weights, {"first.weight": STORED, "second.weight": STORED})

    @promises.LOADING
    def test_a_missing_tensor_is_refused_or_initialised(self) -> None:
        expected = self._materialized(self._deferred_network())
        checkpoint = {name: values for name, values in expected.items() if name != "normal.weight"}
        model = self._deferred_network()
        deferred = self._deferred_names(model)
        with pytest.raises(hyperinit.HyperinitError, match=r"normal\.weight"):
            self._loaded(model, checkpoint)
        assert self._deferred_names(model) == deferred
        assert_same_weights(self._loaded(model, checkpoint, missing="init", seed=0), expected)

    @promises.LOADING
    def test_a_linear_layer_saved_by_pytorch_computes_the_same(self) -> None:
        weight, bias = STORED[:4], STORED[4]  # Square, so that the shape gives no hint.
        with self._deferring():
            layer = self.linear(4, 4)
        hyperinit.load(layer, {"weight": weight, "bias": bias}, saved_by="torch")
        outputs = self.forward(layer, np.eye(4, dtype=np.float32))
        assert_same(self._values(outputs), weight.T + bias)

    @promises.LOADING
    def test_numbered_shards_fill_a_real_tensor(self) -> None:
        layer = self._layer()
        loader = hyperinit.ShardedTensorLoader(layer.weight, num_shards=2, shard_dim=1)
        loader.load_shard(1, STORED[:, 2:])
        loader.load_shard(0, STORED[:, :2])
        assert loader.is_complete()
        assert_same(self._values(layer.weight), STORED)

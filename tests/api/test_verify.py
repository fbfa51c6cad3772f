"""`verify` on the toy backend, with threads as ranks. Real ranks are in each framework's tests."""

import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import hyperinit
from hyperinit import Mesh, Partial, Replicate, Shard, TensorSpec
from hyperinit.plugins import Constant, UsageError
from tests import toy
from tests.toy import Model, Tensor, ToyBackend


@pytest.fixture(autouse=True)
def _toy(monkeypatch):
    toy.register(monkeypatch)


@pytest.fixture
def on_ranks(monkeypatch):
    """Verifies one model on each rank. Returns their common verdict, and notes the traffic."""

    def on_ranks(*models, renames=None):
        barrier, slots = threading.Barrier(len(models), timeout=30), [b""] * len(models)
        local, on_ranks.sent = threading.local(), []

        def all_gather(backend, data):
            slots[local.rank] = data
            on_ranks.sent.append(len(data))
            barrier.wait()
            gathered = list(slots)
            barrier.wait()
            return gathered

        def verdict(rank):
            local.rank = rank
            try:
                return hyperinit.verify(models[rank], rename=renames and renames[rank])
            except hyperinit.HyperinitError as error:
                return str(error)

        monkeypatch.setattr(ToyBackend, "_all_gather", all_gather)
        with ThreadPoolExecutor(len(models)) as pool:
            [common] = set(pool.map(verdict, range(len(models))))
        return common

    return on_ranks


def test_a_sound_model_passes():
    tensors = {"w": np.ones((2, 3)), "empty": np.ones((0, 3)), "count": np.int64(1)}
    assert hyperinit.verify(Model({**tensors, "mask": Tensor([-np.inf], kind="buffer")})) is None


def test_every_fault_is_named_at_once():
    model = Model({"late": Constant((2,), "float32", 0), "good": [1.0], "bad": [1.0, np.nan]})
    with pytest.raises(RuntimeError) as caught:
        hyperinit.verify(model)
    assert str(caught.value).splitlines()[1:] == [
        "- Still deferred: 'late'. Call materialize or load.",
        "- NaN or infinity: 'bad'.",
    ]


@pytest.mark.parametrize(
    "dtype", ["float16", "float64", "complex64", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
)
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_the_last_value_of_a_large_transposed_weight_is_seen(dtype, value):
    model = Model({"w": np.zeros((9 << 20) // np.dtype(dtype).itemsize, dtype).reshape(-1, 64).T})
    model["w"][-1, -1] = value
    with pytest.raises(RuntimeError, match="NaN or infinity: 'w'"):
        hyperinit.verify(model)


def test_a_fault_on_one_rank_is_raised_on_all(on_ranks):
    spec = TensorSpec((3,), "float64", Mesh(dp=3), Shard(0))
    models = [Model({"w": Tensor([x], spec=spec, rank=r)}) for r, x in enumerate([0, np.inf, 2.0])]
    assert on_ranks(*models).endswith("\n- NaN or infinity on rank 1: 'w'.")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(
    placements=st.tuples(*[st.sampled_from([Replicate(), Shard(0), Shard(1)])] * 2),
    shape=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    culprit=st.integers(0, 3),
)
def test_one_wrong_bit_is_found_exactly_if_the_shard_has_a_replica(
    on_ranks, placements, shape, culprit
):
    spec = TensorSpec(shape, "float32", Mesh(a=2, b=2), placements)
    whole = np.arange(np.prod(shape), dtype="float32").reshape(shape)
    shards = [whole[(spec.boxes(rank) or [np.s_[:0]])[0]] for rank in range(4)]
    models = [Model({"w": Tensor(each, spec=spec, rank=r)}) for r, each in enumerate(shards)]
    assert on_ranks(*models) is None
    if shards[culprit].size:
        models[culprit]["w"].view("uint32")[-1, -1] ^= 1
        assert (on_ranks(*models) is not None) == (Replicate() in placements)


def test_only_digests_travel_and_the_order_in_memory_does_not_count(on_ranks):
    values = np.arange(40_000.0).reshape(200, 200)
    assert on_ranks(Model({"w": values}), Model({"w": np.asfortranarray(values)})) is None
    assert max(on_ranks.sent) == 16


def test_buffers_are_compared_but_not_running_statistics_or_partial_sums(on_ranks):
    def model(value):
        partial = TensorSpec((1,), "float64", Mesh(tp=2), Partial())
        return Model(
            {
                "table": Tensor([value], kind="buffer"),
                "mean": Tensor([value], kind="buffer", role="batch_norm.running_mean"),
                "sum": Tensor([value], spec=partial, rank=0),
            }
        )

    assert "\n- Replicas differ on ranks 0, 1: 'table'. " in on_ranks(model(0.0), model(1.0))


def test_stages_are_compared_under_their_names_in_the_whole_model(on_ranks):
    stages = Model({"0.w": [0.0], "tied": [5.0]}), Model({"0.w": [1.0], "tied": [5.0]})
    assert "'0.w'" in on_ranks(*stages)
    assert on_ranks(*stages, renames=[None, {"0": "1"}]) is None
    stages[1]["tied"][0] = 6
    assert "ranks 0, 1: 'tied'." in on_ranks(*stages, renames=[None, {"0": "1"}])


def test_a_rank_that_cannot_check_leaves_none_waiting(on_ranks):
    model = Model({"a": [0.0], "b": [0.0]})
    verdict = on_ranks(model, model, renames=[None, {"a": "b"}])
    assert "failed on rank 1" in verdict
    assert "Several tensors are named 'b'" in verdict


def test_values_that_cannot_be_read_draw_a_warning(monkeypatch):
    def read(backend, tensor):
        raise UsageError("It is sparse.")

    monkeypatch.setattr(ToyBackend, "read", read)
    with pytest.warns(hyperinit.HyperinitWarning, match="'w' were not verified. It is sparse."):
        hyperinit.verify(Model({"w": [1.0]}))

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyperinit import HyperinitError, ShardedTensorLoader
from tests.checkpoint.loading.toys import numbers
from tests.strategies import shapes
from tests.toy import Tensor, ToyBackend


@given(shapes(smallest=0, min_dims=1), st.integers(1, 5), st.booleans(), st.data())
def test_shards_in_any_order_fill_the_target(shape, count, adds, data):
    dim = data.draw(st.integers(0, len(shape) - 1))
    whole, target = numbers(*shape), np.ones(shape[::-1], np.float16).T
    size = -(-shape[dim] // count)
    shards = np.split(whole, [size * n for n in range(1, count)], dim)
    loader = ShardedTensorLoader(target, count, dim, "add" if adds else "set")
    for shard_id in data.draw(st.permutations(range(count))):
        assert not loader.is_complete()
        loader.load_shard(shard_id, shards[shard_id])
    assert loader.is_complete()
    np.testing.assert_array_equal(target, whole + adds)


@pytest.mark.parametrize("shape", [(), (2, 2)])
@pytest.mark.parametrize(("mode", "expected"), [("set", 10), ("add", 11)])
def test_of_copies_all_must_arrive_and_the_first_counts(shape, mode, expected):
    target = np.ones(shape)
    loader = ShardedTensorLoader(target, 3, -1, mode)
    for shard_id in (2, 0, 1):
        assert not loader.is_complete()
        loader.load_shard(shard_id, np.full(shape, 10.0 + shard_id))
    assert loader.is_complete()
    assert (target == expected).all()


@pytest.mark.parametrize(
    ("shard_id", "value", "words"),
    [
        (0, numbers(3), "loaded already"),
        (2, numbers(2), "no shard 2"),
        (-1, numbers(2), "no shard -1"),
        (1.0, numbers(2), "must be an integer"),
        (1, numbers(3), r"shape \(3,\).*shape \(2,\)"),
        (1, numbers(1), r"shape \(1,\)"),
        (1, numbers(2, dtype="int8"), "quantised"),
        (1, np.array(["a", "b"]), "holds numbers"),
        (1, None, "Expected a NumPy array"),
    ],
)
def test_a_bad_shard_changes_nothing(shard_id, value, words):
    target = np.ones(5)
    loader = ShardedTensorLoader(target, 2, 0, "add")
    loader.load_shard(0, numbers(3))
    with pytest.raises(HyperinitError, match=words):
        loader.load_shard(shard_id, value)
    assert not loader.is_complete()
    loader.load_shard(1, numbers(2))
    assert target.tolist() == [1, 2, 3, 1, 2]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((np.ones(2), 0, 0), "num_shards"),
        ((np.ones(2), 2, 1), "shard_dim"),
        ((np.ones((2, 2)), 2, -2), "shard_dim"),
        ((np.ones(2), 2, 0, "sum"), "mode"),
        ((np.broadcast_to(1.0, 2), 2, 0), "read-only"),
        (([1.0], 1, 0), "Expected a tensor"),
    ],
)
def test_bad_arguments_are_explained(arguments, words):
    with pytest.raises(HyperinitError, match=words):
        ShardedTensorLoader(*arguments)


@pytest.mark.usefixtures("_toy")
def test_threads_fill_a_tensor_that_is_read_by_copy(monkeypatch):
    monkeypatch.setattr(ToyBackend, "read", lambda self, tensor: tensor.array.copy())
    whole = numbers(16, 20000)
    target = Tensor(np.zeros_like(whole))
    loader = ShardedTensorLoader(target, 16, 0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(loader.load_shard, range(16), map(Tensor, np.split(whole, 16))))
    np.testing.assert_array_equal(target.array, whole)


def test_checks_hold_under_python_o():
    script = """
import numpy as np, hyperinit
loader = hyperinit.ShardedTensorLoader(target := np.zeros(4), 2, 0, "add")
for shard_id, size in [(0, 2), (0, 2), (5, 2), (1, 1)]:
    try:
        loader.load_shard(shard_id, np.ones(size))
    except ValueError:
        print("refused", end=" ")
print(target)
"""
    output = subprocess.check_output([sys.executable, "-O", "-c", script], text=True)
    assert output.strip() == "refused refused refused [1. 1. 0. 0.]"

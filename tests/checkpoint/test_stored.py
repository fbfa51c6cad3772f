"""Lazy indexing and joining, against NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from hyperinit import HyperinitError, concat, open_checkpoint
from hyperinit.checkpoint.stored.tensors import recipe_of, saver_of
from hyperinit.core.dtypes import BFLOAT16
from hyperinit.core.recipes.base import Context
from tests.checkpoint.checks import assert_same

ARRAYS = {
    "a": np.arange(60, dtype=np.float32).reshape(3, 4, 5),
    "half": np.float16([1.001, 2]),
    "brain": np.array([1e30, 3], BFLOAT16),
    "integers": np.int8([1, 2]),
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    file = tmp_path_factory.mktemp("stored") / "model.safetensors"
    save_file(ARRAYS, file, {"format": "pt"})
    return open_checkpoint(file)


@given(st.data())
def test_any_chain_of_operations_equals_numpys(stored, data):
    tensor, array = stored["a"], ARRAYS["a"]
    ends = st.none() | st.integers(-6, 6)
    for operation in data.draw(st.lists(st.sampled_from(["index", "T", "concat"]), max_size=5)):
        if operation == "T":
            tensor, array = tensor.T, array.T
        elif operation == "concat" and array.ndim:
            dim = data.draw(st.integers(-array.ndim, array.ndim - 1))
            tensor, array = concat([tensor, -array], dim), np.concatenate([array, -array], dim)
        else:
            slices = st.builds(slice, ends, ends, st.integers(1, 3))
            index = [
                data.draw(slices | st.integers(-size, size - 1) if size else slices)
                for size in array.shape
            ]
            index.insert(data.draw(st.integers(0, len(index))), None)
            tensor, array = tensor[(*index, ...)], array[(*index, ...)]
    assert_same(tensor, array)
    assert saver_of(tensor) == "torch"


def test_a_slice_of_stacked_tensors_reads_only_itself(stored):
    stacked = concat([stored["a"][None], stored["a"][None]], 0)
    context = Context()
    assert_same(recipe_of(stacked[1, 2]).compute(context), ARRAYS["a"][2])
    assert context.reads == [4 * 5 * 4]


def test_floats_of_different_dtypes_lose_nothing(stored):
    expected = np.concatenate([ARRAYS[name].astype(np.float32) for name in ("half", "brain")])
    assert_same(concat([stored["half"], stored["brain"]], 0), expected)
    assert_same(np.asarray(stored["half"], np.float64), ARRAYS["half"].astype(np.float64))


def test_tensors_of_different_frameworks_are_not_joined(stored, tmp_path):
    save_file(ARRAYS, tmp_path / "other", {"format": "pt", "hyperinit.saved_by": "paddle"})
    with pytest.raises(ValueError, match="by paddle and by torch"):
        concat([stored["a"], open_checkpoint(tmp_path / "other")["a"]], 0)


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda s: s["b"], KeyError, "no tensor named 'b'"),
        (lambda s: s["a"][3], IndexError, "outside"),
        (lambda s: s["a"][::-1], IndexError, "positive"),
        (lambda s: s["a"][[0, 1]], IndexError, "lazily"),
        (lambda s: concat([], 0), ValueError, "at least one"),
        (lambda s: concat(s["a"], 0), TypeError, "list"),
        (lambda s: concat([s["a"], [1]], 0), TypeError, "not list"),
        (lambda s: concat([s["a"]], 3), ValueError, "no dimension 3"),
        (lambda s: concat([s["a"], s["a"].T], 0), ValueError, r"\(5, 4, 3\)"),
        (lambda s: concat([s["half"], s["integers"]], 0), ValueError, "float16 and int8"),
        (lambda s: open_checkpoint(3), TypeError, "not int"),
        (lambda s: open_checkpoint(""), ValueError, "not a path"),
        (lambda s: open_checkpoint(".", format="gguf"), ValueError, "safetensors"),
        (lambda s: open_checkpoint(".", split={"a": "0"}), TypeError, "split"),
    ],
)
def test_mistakes(stored, mistake, kind, words):
    with pytest.raises(kind, match=words) as caught:
        mistake(stored)
    assert isinstance(caught.value, HyperinitError)

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from hyperinit import HyperinitError
from hyperinit.core.random.stream import Normal
from hyperinit.core.recipes.base import Context
from hyperinit.core.recipes.indexing import is_basic, read_index, write_index
from hyperinit.core.recipes.kinds import Constant, Draw, Values, draws_in

SHAPES = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5)


def numbered(shape, start=0):
    return np.arange(start, start + math.prod(shape), dtype=np.float32).reshape(shape)


def rising(entry):
    if isinstance(entry, slice) and (entry.step or 1) < 0:
        return slice(entry.stop, entry.start, -entry.step)
    return entry


def indices(shape):
    return arrays.basic_indices(shape, allow_newaxis=True).map(
        lambda index: tuple(map(rising, index)) if isinstance(index, tuple) else rising(index)
    )


def assert_holds(recipe, expected):
    np.testing.assert_array_equal(recipe.compute(Context()), expected, strict=True)


@given(SHAPES, st.data())
def test_chains_of_reads_match_numpy(shape, data):
    expected = numbered(shape)
    recipe = Values(expected)
    for _ in range(3):
        index = data.draw(indices(expected.shape))
        recipe, expected = read_index(recipe, index), np.asarray(expected[index])
        assert_holds(recipe, expected)


@given(SHAPES, st.data())
def test_writes_and_reads_of_them_match_numpy(shape, data):
    expected = numbered(shape)
    recipe = Values(expected.copy())
    for step in range(1, 4):
        index = data.draw(indices(shape))
        region = np.shape(expected[index])
        kept = region[data.draw(st.integers(0, len(region))) :]
        value = numbered(tuple(data.draw(st.sampled_from([1, n])) for n in kept), 1000 * step)
        recipe, expected[index] = write_index(recipe, index, Values(value)), value
        assert_holds(recipe, expected)
        index = data.draw(indices(shape))
        assert_holds(read_index(recipe, index), np.asarray(expected[index]))


def test_a_written_value_takes_the_tensors_dtype_and_loses_leading_ones():
    recipe = write_index(Constant((2, 2), "int64", 0), 0, 2.9)
    recipe = write_index(recipe, np.int32(-1), Values(np.array([[[3.5, 4.5]]])))
    assert_holds(recipe, np.array([[2, 2], [3, 4]]))


def test_a_write_to_everything_forgets_the_old_draw():
    assert not draws_in(write_index(Draw((2, 3), "float32", Normal(0, 1)), (None, ...), 0))


@pytest.mark.parametrize(
    "index",
    [[0], True, 0.0, "a", np.array([0]), slice(None, None, -1), slice(0, 1, 0), (0, slice(0.5))],
    ids=repr,
)
def test_other_kinds_of_index_are_refused(index):
    assert not is_basic(index)
    with pytest.raises(IndexError, match="lazily"):
        read_index(Values(numbered((2, 3))), index)


@pytest.mark.parametrize("index", [2, -3, (0, 3), (0, 0, 0), (..., 0, ...)], ids=repr)
def test_an_index_that_does_not_fit_is_refused(index):
    with pytest.raises(IndexError, match=r"\(2, 3\)") as caught:
        read_index(Values(numbered((2, 3))), index)
    assert isinstance(caught.value, HyperinitError)


@pytest.mark.parametrize("shape", [(2,), (2, 3), (0,)])
def test_a_value_that_does_not_fit_is_refused(shape):
    with pytest.raises(ValueError, match="region of shape"):
        write_index(Values(numbered((2, 3))), 0, Values(numbered(shape)))

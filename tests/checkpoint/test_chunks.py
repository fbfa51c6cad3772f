"""Chunks must cover a tensor exactly once."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hyperinit.checkpoint.stored.chunks import assemble
from hyperinit.core.errors import CheckpointError
from hyperinit.core.layout import boxes
from hyperinit.core.recipes.base import Context
from hyperinit.core.recipes.kinds import Values


@st.composite
def tilings(draw, box):
    """A box cut in two again and again, unevenly and into empty parts too."""
    if not box or not draw(st.integers(0, 4)) or boxes.volume(box) < 2:
        return [box]
    dim = draw(st.integers(0, len(box) - 1))
    at = draw(st.integers(0, len(box[dim]) - 1))
    halves = ((*box[:dim], span, *box[dim + 1 :]) for span in (box[dim][:at], box[dim][at:]))
    return list(itertools.chain.from_iterable(draw(tilings(half)) for half in halves))


@settings(max_examples=200)
@given(st.data())
def test_accepted_exactly_if_each_element_is_covered_once(data):
    shape = data.draw(st.lists(st.integers(1, 4), max_size=3).map(tuple))
    whole = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    tiles = data.draw(tilings(boxes.whole(shape)))
    covered, chunks = np.zeros(shape, int), []
    moved = data.draw(st.integers(0, 2 * len(tiles)))  # Moving keeps the total volume right.
    for number, tile in enumerate(tiles):
        if number == moved:
            starts = [
                data.draw(st.integers(0, n - len(s))) for n, s in zip(shape, tile, strict=True)
            ]
            tile = tuple(range(a, a + len(s)) for a, s in zip(starts, tile, strict=True))
        covered[boxes.index_of(tile)] += 1
        chunks.append((tuple(span.start for span in tile), Values(whole[boxes.index_of(tile)])))
    if (covered == 1).all():
        source = assemble("file", "w", shape, whole.dtype, chunks)
        np.testing.assert_array_equal(source.compute(Context()), whole)
    else:
        with pytest.raises(CheckpointError, match="chunks of 'w' overlap"):
            assemble("file", "w", shape, whole.dtype, chunks)


@pytest.mark.parametrize(
    ("corners", "words"),
    [
        ([(0,)], "missing"),
        ([(0,), (3,)], "outside"),
        ([(0,), (0,), (2,)], "overlap"),
        ([()], "dim"),
    ],
)
def test_faults_are_named(corners, words):
    chunks = [(corner, Values(np.zeros(2))) for corner in corners]
    with pytest.raises(CheckpointError, match=words):
        assemble("file", "w", (4,), np.dtype(float), chunks)

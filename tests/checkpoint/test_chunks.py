"""Chunks must cover a tensor exactly once."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hyperinit import Mesh, Shard, ShardPlan, StoredTensor, load
from hyperinit.checkpoint.stored.chunks import Chunks, Tiling, assemble
from hyperinit.core.errors import CheckpointError
from hyperinit.core.layout import boxes
from hyperinit.core.recipes.base import Context
from hyperinit.core.recipes.indexing import read_index
from hyperinit.core.recipes.kinds import Values
from tests import toy
from tests.checkpoint.loading.toys import model_for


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


@given(st.data())
def test_a_part_is_read_from_chunks_that_are_made_on_demand(data):
    whole = np.arange(30).reshape(5, 6)
    tiles = data.draw(tilings(boxes.whole(whole.shape)))
    listed = [(tuple(span.start for span in tile), boxes.shape_of(tile)) for tile in tiles]
    tiling = Tiling("file", "w", whole.shape, listed)
    source = Chunks(tiling, whole.dtype, lambda n: Values(whole[boxes.index_of(tiles[n])]))
    index = tuple(data.draw(st.slices(n).filter(lambda s: (s.step or 1) > 0)) for n in whole.shape)
    part = read_index(source, index).transpose((1, 0))
    np.testing.assert_array_equal(part.compute(Context()), whole[index].T)
    np.testing.assert_array_equal(source.compute(Context()), whole)


def test_a_rank_does_not_make_the_others_chunks(monkeypatch):
    toy.register(monkeypatch)
    made = []

    def chunk(number):
        made.append(number)
        return Values(np.full(2, number, "float32"))

    tiling = Tiling("file", "w", (512,), [((2 * n,), (2,)) for n in range(256)])
    stored = {"w": StoredTensor(Chunks(tiling, np.dtype("float32"), chunk))}
    model = model_for({"w": np.zeros(512, "float32")})
    load(model, stored, plan=ShardPlan(Mesh(dp=128), {"w": Shard(0)}, rank=50))
    assert model["w"].tolist() == [100, 100, 101, 101]
    assert len(made) <= 4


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

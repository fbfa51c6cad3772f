"""The arithmetic for all ranks at once, against `TensorSpec`'s for one."""

import itertools
import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hyperinit import Mesh, Partial, Replicate, Shard, TensorSpec
from hyperinit.api.summary import blocks, shares


@st.composite
def specs(draw, least=0):
    shape = draw(st.lists(st.integers(least, 11), min_size=least, max_size=3 - least))
    sizes = draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    ranks = draw(st.permutations(range(2, 2 + math.prod(sizes))))

    def placement():
        dim = draw(st.integers(-2, len(shape) - 1))
        if dim < 0:
            return (Partial(), Replicate())[dim]
        cuts = sorted(draw(st.lists(st.integers(0, shape[dim]), max_size=2)))
        return Shard(dim, np.diff([0, *cuts, shape[dim]]) if cuts else None)

    mesh = Mesh.from_ranks(np.reshape(ranks, sizes))
    order = draw(st.permutations(range(len(sizes))))
    return TensorSpec(shape, "float16", mesh, [placement() for _ in sizes], split_order=order)


@given(specs())
def test_bytes_follow_the_local_shapes(spec):
    held = np.broadcast_to(shares.held_bytes(spec), spec.mesh.shape).ravel().tolist()
    assert held == [2 * math.prod(spec.local_shape(rank)) for rank in spec.mesh.ranks]


@given(specs(least=1))
def test_the_drawn_blocks_are_the_ranks_boxes(spec):
    grid, held = shares.rank_grid(spec.mesh), shares.held_bytes(spec)
    drawn = {
        (rank, *((band.span.start, band.span.stop) for band in crossing))
        for crossing in itertools.product(*(blocks.bands(spec, d) for d in blocks.drawn_dims(spec)))
        for rank in blocks.holders(grid, held, *crossing)
    }
    assert drawn == {
        (rank, *((index.start, index.stop) for index in box))
        for rank in spec.mesh.ranks
        for box in spec.boxes(rank)
    }


def test_of_many_bands_the_first_and_the_last_are_drawn():
    *first, left_out, last = blocks.bands(TensorSpec([199], "int8", Mesh(tp=128), Shard(0)), 0)
    assert [band.span for band in first] == [range(n, n + 2) for n in (0, 2, 4, 6)]
    assert (left_out, last.span, last.place) == (95, range(198, 199), {0: 99})

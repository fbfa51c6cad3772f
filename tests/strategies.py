"""Hypothesis strategies for shapes, boxes and layouts."""

from hypothesis import strategies as st

from hyperinit import Mesh, Replicate, Shard, TensorSpec


def shapes(smallest=1, min_dims=0):
    return st.lists(st.integers(smallest, 7), min_size=min_dims, max_size=3).map(tuple)


@st.composite
def boxes_in(draw, shape):
    """A non-empty box, with steps."""
    starts = [draw(st.integers(0, size - 1)) for size in shape]
    return tuple(
        range(start, draw(st.integers(start + 1, size)), draw(st.integers(1, 3)))
        for start, size in zip(starts, shape, strict=True)
    )


@st.composite
def specs(draw):
    shape = draw(shapes(smallest=0, min_dims=1))
    sizes = draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    placements = []
    for _ in sizes:
        dim = draw(st.none() | st.integers(-len(shape), len(shape) - 1))
        if dim is None:
            placements.append(Replicate())
        else:
            first = draw(st.none() | st.integers(0, shape[dim]))
            placements.append(Shard(dim, None if first is None else (first, shape[dim] - first)))
    mesh = Mesh(**dict(zip("abc", sizes, strict=False)))
    order = draw(st.permutations(range(len(sizes))))
    return TensorSpec(shape, "float32", mesh, placements, split_order=order)

import numpy as np
import pytest
from hypothesis import given

from hyperinit import HyperinitError, Mesh, Partial, Replicate, Shard, ShardPlan, TensorSpec
from tests.strategies import specs


def rows(spec, rank):
    return [row for (span, *_) in spec.boxes(rank) for row in range(span.start, span.stop)]


@given(specs())
def test_the_boxes_of_distinct_slices_cover_the_tensor_once(spec):
    by_slice = {}
    for rank in range(spec.mesh.size):
        assert by_slice.setdefault(spec.slice_index(rank), spec.boxes(rank)) == spec.boxes(rank)
        held = sum(np.empty(spec.shape)[box].size for box in spec.boxes(rank))
        assert held == np.prod(spec.local_shape(rank))
    covered = np.zeros(spec.shape, int)
    for boxes in by_slice.values():
        for box in boxes:
            covered[box] += 1
    assert (covered == 1).all()


@pytest.mark.parametrize(("size", "expected"), [(10, [3, 3, 3, 1]), (6, [2, 2, 2, 0])])
def test_uneven_splits_have_parts_of_the_rounded_up_size(size, expected):
    spec = TensorSpec((size, 2), "float32", Mesh(tp=4), Shard(0))
    assert [spec.local_shape(rank) for rank in range(4)] == [(n, 2) for n in expected]


def test_each_segment_is_split_on_its_own():
    spec = TensorSpec((12, 4), "float32", Mesh(tp=2), Shard(0, segments=(4, 4, 4)))
    assert rows(spec, 0) == [0, 1, 4, 5, 8, 9]


def test_two_axes_split_a_dimension_left_to_right_unless_ordered():
    arguments = (8,), "float32", Mesh(dp=2, tp=2), [Shard(0), Shard(0)]
    assert rows(TensorSpec(*arguments), 1) == [2, 3]
    assert rows(TensorSpec(*arguments, split_order=(1, 0)), 1) == [4, 5]


def test_dims_mapping_and_partial():
    spec = TensorSpec((4, 4, 4), "bf16", Mesh(a=2, b=2, c=2), [Shard(-1), Partial(), Shard(0)])
    assert spec.dims_mapping == (2, -1, 0)
    assert spec.local_shape(7) == (2, 4, 2)
    assert spec.dtype == "bfloat16"


def test_an_engines_mesh_goes_by_process_ranks():
    spec = TensorSpec((4,), "float32", Mesh.from_ranks([6, 2], ["tp"]), Shard(0))
    assert (rows(spec, 6), rows(spec, 2)) == ([0, 1], [2, 3])


def test_a_spec_reads_as_the_code_that_makes_it():
    spec = TensorSpec((4, 6), "float16", Mesh(dp=2, tp=3), [Replicate(), Shard(1, (3, 3))], "w")
    assert eval(repr(spec)) == spec
    assert len({spec, eval(repr(spec))}) == 1


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: Mesh(), ValueError, "needs axes"),
        (lambda: Mesh(tp=0), ValueError, "size 1 or more"),
        (lambda: Mesh(tp=2.0), TypeError, "'tp' must be an integer"),
        (lambda: Mesh.from_ranks([0, 0]), ValueError, "distinct ranks"),
        (lambda: TensorSpec((4,), "float33"), ValueError, "Unknown dtype 'float33'"),
        (lambda: TensorSpec((-4,), "float32"), ValueError, "negative size"),
        (lambda: TensorSpec((4,), "float32", None, Shard(0)), ValueError, "no mesh"),
        (lambda: TensorSpec((4,), "int8", Mesh(tp=2), Shard(1), "w"), ValueError, "'w'.*of range"),
        (lambda: TensorSpec((4,), "int8", Mesh(tp=2), Shard(0, (1, 2))), ValueError, "up to 4"),
        (lambda: TensorSpec((4,), "int8", Mesh(tp=2)).boxes(2), ValueError, "Rank 2 is outside"),
        (lambda: ShardPlan(Mesh(tp=2), {}, rank=-1), ValueError, "Rank -1 is outside"),
        (lambda: ShardPlan(Mesh(a=2, b=2), {"*": Shard(0)}), ValueError, "one placement per axis"),
        (lambda: ShardPlan(Mesh(tp=2), {"*": 0}), TypeError, "Shard.dim."),
        (lambda: ShardPlan(2, {}), TypeError, "hyperinit.Mesh"),
    ],
)
def test_bad_input(make, kind, message):
    with pytest.raises(kind, match=message) as raised:
        make()
    assert isinstance(raised.value, HyperinitError)

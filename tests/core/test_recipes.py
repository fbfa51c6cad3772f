"""Any chain of views and writes must equal NumPy's, in every box."""

import math
import tracemalloc
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hyperinit.core.layout import boxes
from hyperinit.core.random.stream import Normal, derive_key
from hyperinit.core.recipes.base import Context
from hyperinit.core.recipes.joining import concatenated
from hyperinit.core.recipes.kinds import (
    Constant,
    Draw,
    Pointwise,
    Replay,
    Unknown,
    Values,
    cast,
    constant_in,
    draws_in,
    is_portable,
    unknown_in,
)
from hyperinit.core.recipes.strided import Geometry, read_strided, write_strided
from tests.strategies import boxes_in, shapes


def numbered(shape, first=0):
    return np.arange(first, first + math.prod(shape), dtype=np.float32).reshape(shape)


def normal(shape, dtype="float32"):
    return Draw(shape, dtype, Normal(0, 1))


def keyed(recipe):
    return Context({draw.serial: derive_key(0, "w", n) for n, draw in enumerate(draws_in(recipe))})


def values_and_peak(recipe):
    tracemalloc.start()
    values = recipe.compute(Context())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return values, peak


def other_shape(data, size):
    first = data.draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0]))
    return tuple(data.draw(st.permutations([first, size // first, 1])))


def step(data, recipe, array):
    kind = data.draw(
        st.sampled_from(["window", "transpose", "reshape", "repeat", "write", "add", "join"])
    )
    box = data.draw(boxes_in(array.shape))
    if kind == "window":
        return recipe.window(box), array[boxes.index_of(box)]
    if kind == "transpose":
        order = data.draw(st.permutations(range(array.ndim)))
        return recipe.transpose(order), array.transpose(order)
    if kind == "reshape":
        shape = other_shape(data, array.size)
        return recipe.reshape(shape), array.reshape(shape)
    if kind == "repeat":
        shape = (2, *(3 if size == 1 else size for size in array.shape))[-4:]
        return recipe.broadcast(shape), np.broadcast_to(array, shape)
    if kind == "join" and array.ndim:
        dim = data.draw(st.integers(-array.ndim, array.ndim - 1))
        parts = [recipe, Values(np.asarray(-array))]
        return concatenated(parts, dim, recipe.dtype), np.concatenate([array, -array], dim)
    if kind == "add":
        return Pointwise("add", recipe, 0.5), np.asarray(array + np.float32(0.5))
    patch, array = numbered(boxes.shape_of(box), data.draw(st.integers(-900, -400))), array.copy()
    array[boxes.index_of(box)] = patch
    return recipe.overwrite(box, Values(patch)), array


@settings(max_examples=300)
@given(shapes(), st.data())
def test_views_and_writes_equal_numpys(shape, data):
    array = numbered(shape)
    recipe = Values(array)
    for _ in range(data.draw(st.integers(1, 6))):
        recipe, array = step(data, recipe, array)
    box = data.draw(boxes_in(array.shape))
    out = np.empty(boxes.shape_of(box)[::-1], np.float64).T
    recipe.fill(box, out, Context())
    np.testing.assert_array_equal(out, array[boxes.index_of(box)], strict=False)
    np.testing.assert_array_equal(recipe.compute(Context()), array, strict=True)
    assert sorted(recipe.order) == list(range(array.ndim))


@st.composite
def views(draw, base):
    view = base.reshape(other_shape(draw(st.data()), base.size)) if draw(st.booleans()) else base
    view = view[boxes.index_of(draw(boxes_in(view.shape)))]
    if view.flags.c_contiguous and draw(st.booleans()):
        view = view.reshape(other_shape(draw(st.data()), view.size))
    if view.ndim > 1 and draw(st.booleans()):
        view = view.diagonal()
    view = view.transpose(draw(st.permutations(range(view.ndim))))
    strides = tuple(stride // view.itemsize for stride in view.strides)
    return Geometry(view.shape, strides, int(view.flat[0]))


@settings(max_examples=300)
@given(shapes(min_dims=1), st.data())
def test_strided_reads_and_writes_equal_numpys(shape, data):
    array = numbered(shape)
    view, base = data.draw(views(array)), Values(array.copy())
    np.testing.assert_array_equal(read_strided(base, view).compute(Context()), view.of(array))
    view.of(array)[...] = patch = numbered(view.shape, -1000)
    written = write_strided(base, view, Values(patch))
    np.testing.assert_array_equal(written.compute(Context()).ravel(), array.ravel())


@pytest.mark.parametrize(
    "view",
    [
        Geometry((6, 4), (1, 6)),
        Geometry((4, 3), (6, 2), 1),
        Geometry((4,), (7,)),
        Geometry((2, 5), (5, 1), 3),
        Geometry((2, 2, 3), (12, 6, 1), 3),
    ],
    ids=["transpose", "odd columns", "diagonal", "part of a flat buffer", "heads"],
)
def test_usual_views_stay_portable(view):
    assert is_portable(read_strided(normal((4, 6)), view))
    assert is_portable(write_strided(normal((4, 6)), view, normal(view.shape)))


@given(shapes(), st.integers(1, 50), st.data())
def test_slabs_are_bounded_and_cover_the_shape_once(shape, limit, data):
    covered = np.zeros(shape, int)
    for slab in boxes.slabs(shape, limit, data.draw(st.permutations(range(len(shape))))):
        assert boxes.volume(slab) <= limit
        covered[boxes.index_of(slab)] += 1
    assert (covered == 1).all()


def test_a_sparse_box_of_a_reshape_is_read_in_parts(monkeypatch):
    monkeypatch.setattr("hyperinit.core.recipes.base.SCRATCH", 5)
    array = numbered((6, 10))
    column = Values(array).reshape((4, 15)).compute(Context(), (range(4), range(2, 9)))
    np.testing.assert_array_equal(column, array.reshape(4, 15)[:, 2:9])


def test_a_draw_that_is_overwritten_in_parts_is_gone():
    recipe, even, odd = normal((4, 4)), normal((4, 2)), normal((4, 2))
    recipe = recipe.overwrite((range(4), range(0, 4, 2)), even)
    assert len(draws_in(recipe)) == 2
    assert draws_in(recipe.overwrite((range(4), range(1, 4, 2)), odd)) == [even, odd]


def test_what_is_overwritten_is_neither_unknown_nor_replayed():
    halves = [(range(start, start + 2),) for start in (0, 2)]
    recipe = Replay((4,), "float32", "negative", np.negative, [Unknown((4,), "float32", "is lost")])
    for box in halves:
        product = Pointwise("mul", recipe, 2)
        assert (is_portable(product), unknown_in(product).reason) == (False, "is lost")
        recipe = recipe.overwrite(box, normal((2,)))
    assert (is_portable(recipe), unknown_in(recipe)) == (True, None)


def test_thousands_of_writes_need_no_deep_recursion():
    recipe = Constant((3000, 2), "float32", -1)
    for row in range(3000):
        recipe = recipe.overwrite((range(row, row + 1), range(2)), Constant((1, 2), "float32", row))
    np.testing.assert_array_equal(recipe.compute(Context())[:, 1], np.arange(3000))


def test_a_long_chain_of_replays_holds_few_tensors_at_once():
    recipe = Constant((1 << 16,), "float32", 0)
    for _ in range(2000):
        recipe = Replay(recipe.shape, "float32", "increment", lambda old: old + 1, [recipe])
    values, peak = values_and_peak(recipe)
    assert (values == 2000).all()
    assert peak < 20 * values.nbytes


def test_random_values_are_rounded_once_and_others_at_every_cast():
    draw = normal((100,), "bfloat16")
    scaled = cast(Pointwise("mul", draw, 0.3), "float32")
    exact = draw.compute(keyed(draw), dtype=np.dtype("float32")) * np.float32(0.3)
    np.testing.assert_array_equal(scaled.compute(keyed(scaled)), exact)
    there_and_back = cast(cast(Values(exact), "float16"), "float32").compute(Context())
    np.testing.assert_array_equal(there_and_back, exact.astype("float16").astype("float32"))


def test_a_long_chain_of_arithmetic_holds_few_slabs_at_once():
    recipe = Values(np.zeros(1 << 16, np.float32))
    for _ in range(3000):
        recipe = Pointwise("add", recipe, 1)
    values, peak = values_and_peak(recipe)
    assert (values == 3000).all()
    assert peak < 20 * values.nbytes


@given(st.lists(st.integers(0, 3), min_size=1, max_size=5).filter(any), st.booleans(), st.data())
def test_the_draws_that_count_are_those_of_which_an_element_is_left(rows, by_writes, data):
    draws = [normal((count, 3)) for count in rows]
    owners = np.repeat(np.arange(len(rows)), rows)[:, None].repeat(3, 1)
    recipe = concatenated(draws, 0, draws[0].dtype)
    if by_writes:
        recipe = normal(owners.shape)
        for draw, end in zip(draws, np.cumsum(rows).tolist(), strict=True):
            recipe = recipe.overwrite((range(end - draw.shape[0], end), range(3)), draw)
    box = data.draw(boxes_in(owners.shape))
    part = cast(Pointwise("mul", recipe, 2), "float16").window(box).transpose((1, 0))
    assert draws_in(part) == [draws[n] for n in np.unique(owners[boxes.index_of(box)])]
    assert np.isfinite(part.compute(keyed(part))).all()


@pytest.mark.parametrize(
    ("values", "constant"),
    [([np.nan] * 3, True), ([0.0, -0.0], False), ([1] * 99999 + [2], False), ([], True), (5, True)],
)
def test_an_array_of_one_value_becomes_a_constant(values, constant):
    array = np.array(values, np.float32)
    found = constant_in(array)
    assert (found is not None) == constant
    assert (found or Values(array)).compute(Context()).tobytes() == array.tobytes()


def test_a_replay_leaves_out_what_was_sliced_away():
    unused = Replay((2,), "float32", "negative", np.negative, [normal((2,))])
    kept = concatenated([unused, normal((2,)), normal((2,))], 0, unused.dtype).window(
        (range(2, 6),)
    )
    negated = Replay((4,), "float32", "negative", np.negative, [kept])
    np.testing.assert_array_equal(negated.compute(keyed(negated)), -kept.compute(keyed(kept)))


@given(st.data())
@settings(max_examples=25)
def test_long_chains_of_writes_and_their_branches(data):
    versions = [(Values(numbered((9, 7))), numbered((9, 7)))]
    for number in range(40):
        recipe, array = versions[-1] if number % 10 else data.draw(st.sampled_from(versions))
        box, array = data.draw(boxes_in(array.shape)), array.copy()
        array[boxes.index_of(box)] += number
        versions.append(
            (recipe.overwrite(box, Pointwise("add", recipe.window(box), number)), array)
        )
    for recipe, array in versions[::8]:
        box = data.draw(boxes_in(array.shape))
        np.testing.assert_array_equal(
            recipe.window(box).compute(Context()), array[boxes.index_of(box)]
        )


def count_calls(monkeypatch, owner, name, work):
    calls, original = [], getattr(owner, name)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda *args: calls.append(None) or original(*args))
        work()
    return len(calls)


def write_rows(count):
    recipe = Constant((2 * count, 4), "float32", 1)
    for row in range(0, 2 * count, 2):
        box = (range(row, row + 1), range(4))
        recipe = recipe.overwrite(box, Pointwise("mul", recipe.window(box), 2.0))
    assert recipe.compute(Context()).sum() == 12 * count


def read_parts(count):
    whole = concatenated([Constant((2,), "int32", n) for n in range(count)], 0, np.dtype("int32"))
    assert [whole.window((range(2 * n, 2 * n + 2),)).value for n in range(count)] == [*range(count)]


@pytest.mark.parametrize("work", [write_rows, read_parts])
def test_four_times_the_pieces_are_four_times_the_work(monkeypatch, work):
    few, many = (count_calls(monkeypatch, boxes, "intersect", partial(work, n)) for n in (64, 256))
    assert many < 5 * few


def test_a_value_that_is_reached_by_many_paths_is_computed_once(monkeypatch):
    recipe, array = Values(numbered((4, 4))), numbered((4, 4))
    for _ in range(18):
        halves = [Pointwise("mul", each, 0.5) for each in (recipe, recipe.transpose((1, 0)))]
        recipe, array = Pointwise("add", *halves), 0.5 * array + 0.5 * array.T
    corner = recipe.window((range(2), range(1, 4)))
    assert count_calls(monkeypatch, Values, "fill", lambda: corner.compute(Context())) < 18
    np.testing.assert_array_equal(corner.compute(Context()), array[:2, 1:])

"""Every variant gives the reference's bits, wherever in the draw and in memory they go."""

import math
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hyperinit.core.errors import UsageError
from hyperinit.core.random import kernel
from hyperinit.core.random.kernel import reference
from hyperinit.core.random.kernel.transform import transform_of
from hyperinit.core.random.stream import Key, Normal, TruncatedNormal, Uniform, derive_key

KEY = derive_key(0, "weight", 0)
DTYPES = [np.float32, ml_dtypes.bfloat16, np.float16, np.float64, ml_dtypes.float8_e4m3fn]
DISTRIBUTIONS = [
    Uniform(-0.1, 0.3),
    Uniform(-3e38, 3e38),
    Normal(0.5, 0.02),
    Normal(0, 1e-5),  # subnormal in float16
    Normal(0, 1e-39),  # and in float32
    Normal(0, 3e38),
    Normal(2, 0),
    TruncatedNormal(0, 1, -2, 2),
    TruncatedNormal(0, 1, 0, math.inf),
]
# Where KEY's draw visits the rows of a table that a small sample never reaches.
RARE = [2577916, 1241927, 756266, 517323, 2846725, 10744729, 20857302, 6516475, 6176987]
RARE += [180065987, 287925763, 39649901, 440347618, 347075070, 1199609653, 3596464579, 6647002295]


def expected_at(distribution, key, shape, offset, strides):
    positions = np.full(shape, offset, np.uint64)
    for index, stride in zip(np.indices(shape, np.uint64), strides, strict=True):
        positions += index * np.uint64(stride)
    if not positions.size:
        return np.empty(shape, np.float32)
    with np.errstate(all="ignore"):
        words = reference.words_at(key, positions.ravel())
        return reference.values_of(transform_of(distribution), words).reshape(shape)


@st.composite
def placements(draw):
    """A shape, strides in the draw, and a way to cut that shape from a larger array."""
    sizes = st.integers(0, 5) | st.sampled_from([16, 33, 64, 255, 513, 1100])
    shape = draw(st.lists(sizes, max_size=4).filter(lambda s: math.prod(n + 1 for n in s) < 50_000))
    dims = range(len(shape))
    strides, run = [0] * len(shape), 1
    for dim in draw(st.permutations(dims)):
        strides[dim] = draw(st.sampled_from([run, run, run, run + 1, 0, 2, 2**33 + 1]))
        run = strides[dim] * shape[dim] % 2**40
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2])) for _ in dims]
    margins = [draw(st.integers(0, 1)) for _ in dims]
    order = draw(st.permutations(dims))

    def cut(dtype):
        outer = [shape[d] * abs(steps[d]) + 2 * margins[d] for d in order]
        memory = np.full(outer, 7, dtype)
        inner = [slice(m, -m or None) for m in margins]
        view = memory.transpose(np.argsort(order))[(*inner, ...)]
        return memory, view[(*(slice(None, None, step) for step in steps), ...)]

    return tuple(strides), cut


@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    distribution=st.sampled_from(DISTRIBUTIONS),
    key=st.binary(min_size=16, max_size=16).map(Key),
    dtype=st.sampled_from(DTYPES),
    offset=st.integers(0, 9) | st.integers(2**34 - 99, 2**34) | st.integers(0, 2**63),
    placement=placements(),
)
def test_any_box_gets_its_values_and_nothing_else_is_written(
    variant, distribution, key, dtype, offset, placement
):
    strides, cut = placement
    (memory, out), (expected_memory, expected) = cut(dtype), cut(dtype)
    kernel.draw(distribution, key, out, offset, strides)
    values = expected_at(distribution, key, out.shape, offset, strides)
    with np.errstate(all="ignore"):
        expected[...] = np.clip(values, -448, 448) if dtype is ml_dtypes.float8_e4m3fn else values
    assert memory.tobytes() == expected_memory.tobytes()


@pytest.mark.parametrize("dtype", DTYPES[:4])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("width", [1, 3, 4, 256, 1031])
def test_a_column_shard_of_many_tiles(variant, width, order, dtype):
    out = np.empty((70_000 // width, width), dtype, order)
    kernel.draw(Normal(0, 1), KEY, out, 5, (4099, 1))
    expected = expected_at(Normal(0, 1), KEY, out.shape, 5, (4099, 1))
    assert out.tobytes() == expected.astype(dtype).tobytes()


@pytest.mark.parametrize("distribution", [Normal(0, 1), TruncatedNormal(0, 1, -6, math.inf)])
def test_the_rarest_words(variant, distribution):
    out = np.empty(40, np.float32)
    for position in RARE:
        kernel.draw(distribution, KEY, out, position - 20, (1,))
        assert abs(out[20]) > 4
        assert np.array_equal(out, expected_at(distribution, KEY, (40,), position - 20, (1,)))


@pytest.mark.parametrize("dtype", ["=f4", "=f2", ">f4"])
def test_unaligned_and_byte_swapped_memory(variant, dtype):
    out = np.zeros(401, np.uint8)[1:].view(dtype)
    kernel.draw(Normal(0, 1), KEY, out, 0, (1,))
    assert np.array_equal(out, expected_at(Normal(0, 1), KEY, out.shape, 0, (1,)).astype(dtype))


def test_threads_may_share_a_new_distribution(variant):
    distribution, out = TruncatedNormal(0, 1, -0.5, 0.7), np.empty((8, 9999), np.float32)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda r: kernel.draw(distribution, KEY, out[r], r * 9999, (1,)), range(8)))
    assert np.array_equal(out, expected_at(distribution, KEY, out.shape, 0, (9999, 1)))


def test_bad_arguments_write_nothing(variant):
    out = np.zeros((2, 2), np.float32)
    with pytest.raises(UsageError, match="one stride for each dimension"):
        kernel.draw(Normal(0, 1), KEY, out, 0, (1,))
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        kernel.draw(Normal(0, 1), KEY, out, 0, (2, 1))
    assert not out.any()


@pytest.mark.backend("torch")
@pytest.mark.skipif(not kernel.VARIANTS, reason="only the C kernel can set the processor's mode")
def test_flushing_subnormals_neither_changes_a_draw_nor_is_undone():
    import torch

    tiny, out = Normal(0, 2e-38), np.empty(100, np.float32)
    expected = expected_at(tiny, KEY, out.shape, 0, (1,))
    assert (abs(expected) < np.finfo(np.float32).tiny).any()
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush subnormals")
    try:
        kernel.draw(tiny, KEY, out, 0, (1,))
        assert np.float32(2e-38) * np.float32(0.25) == 0
    finally:
        torch.set_flush_denormal(False)
    assert out.tobytes() == expected.tobytes()

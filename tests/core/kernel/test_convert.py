import itertools
import mmap
import re
from pathlib import Path

import numpy as np
import pytest

from hyperinit.core.dtypes import as_dtype
from hyperinit.core.random import kernel

pytestmark = pytest.mark.filterwarnings("error")
PAIRS = list(itertools.permutations(["float32", "bfloat16", "float16"], 2))


def hard_values(name):
    """Every 16-bit float; of wider ones, every top half over each kind of tie and near miss."""
    halves = np.arange(2**16, dtype=np.uint32)
    if as_dtype(name).itemsize == 2:
        return halves.astype(np.uint16).view(as_dtype(name))
    ties = np.uint32([0, 0x1000, 0x2000, 0x3000, 0x4000, 0x8000])
    bits = (halves << 16)[:, None] + np.concatenate([ties - 1, ties, ties + 1])
    with np.errstate(all="ignore"):
        values = bits.ravel().view(np.float32).astype(name)
        return values * (1 + 2**-40) if name == "float64" else values


def converted(values, name):
    out = np.empty(values.shape, as_dtype(name))
    kernel.convert(values, out)
    return out


def assert_same_but_for_nan_payloads(actual, expected):
    with np.errstate(all="ignore"):
        nan = np.isnan(expected)
        assert np.array_equal(np.isnan(actual), nan)
    assert actual[~nan].tobytes() == expected[~nan].tobytes()


@pytest.mark.parametrize(("source", "target"), PAIRS)
def test_casts_equal_numpys(variant, source, target):
    values = hard_values(source)
    if variant is None:
        values = values[::17]  # NumPy is slow on subnormals and overflows.
    with np.errstate(all="ignore"):
        expected = values.astype(np.float32).astype(as_dtype(target))
    assert_same_but_for_nan_payloads(converted(values, target), expected)


@pytest.mark.backend("torch")
@pytest.mark.parametrize(
    ("source", "target"), [*PAIRS, ("float64", "float16"), ("float64", "bfloat16")]
)
def test_casts_equal_torchs(source, target):
    import torch

    values = hard_values(source)
    tensor = torch.from_numpy(values.view(np.uint8)).view(getattr(torch, source))
    expected = tensor.to(getattr(torch, target)).view(torch.uint8).numpy().view(as_dtype(target))
    assert_same_but_for_nan_payloads(converted(values, target), expected)


@pytest.mark.parametrize(
    ("source", "target"),
    [*PAIRS, ("float32", "float32"), ("int64", "bfloat16"), ("float64", "float16")],
)
def test_any_strides_on_either_side(variant, source, target):
    numbers = np.random.default_rng(0).integers(-99, 99, (4, 4, 1100))
    s = np.s_
    cuts = [
        s[...],
        s[:, 1:3, 3:-2],
        s[::-1, :, :7],
        s[..., ::2],
        s[:, :, 5],
        s[:0],
        s[1, 2, 3, ...],
    ]
    for cut, (first, second) in itertools.product(cuts, ["CC", "CF", "FC", "FF"]):
        out = np.zeros(numbers.shape, as_dtype(target), second)
        expected = np.zeros_like(numbers)
        expected[cut] = numbers[cut]
        kernel.convert(numbers.astype(as_dtype(source), first)[cut], out[cut])
        assert np.array_equal(out.astype(int), expected)


def test_unaligned_broadcast_and_overlapping_values(variant):
    unaligned = np.zeros(401, np.uint8)[1:].view(np.float32)
    unaligned[:] = np.arange(100)
    rows = np.broadcast_to(unaligned, (3, 100))
    assert np.array_equal(converted(rows, "float16"), rows)

    wide = np.zeros(100, np.float32)
    wide.view(np.float16)[:100] = np.arange(100)
    kernel.convert(wide.view(np.float16)[:100], wide)
    assert np.array_equal(wide, np.arange(100))


@pytest.mark.skipif(
    not (kernel.VARIANTS and Path("/sys/kernel/mm/transparent_hugepage").exists()),
    reason="needs the C kernel and transparent huge pages",
)
def test_advice_covers_the_arrays_pages_and_no_others():
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 9 * page, mmap.MAP_PRIVATE), np.uint8)
    memory[:] = 3
    kernel.advise_huge_pages(memory[page + 64 : 4 * page + 2].view(as_dtype("bfloat16")))
    kernel.advise_huge_pages(memory[::2])
    kernel.advise_huge_pages(memory[6 * page + 1 :][:0])

    start = memory.ctypes.data
    regions = re.findall(
        r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    advised = [(int(a, 16) - start, int(b, 16) - start) for a, b, flags in regions if "hg" in flags]
    assert [(a, b) for a, b in advised if b > 0 and a < memory.size] == [(page, 5 * page)]
    assert (memory == 3).all()

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ml_dtypes import bfloat16, float8_e4m3fn

from hyperinit.cli.comparison import compare
from hyperinit.core.recipes.kinds import Values

nan, inf = np.nan, np.inf


def compared(a, b, rtol=0.0, atol=0.0):
    found = compare(Values(a), Values(b), rtol, atol, lambda count: None)
    return found.differing, found.non_finite, found.largest


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        (np.float32([nan, inf, -inf, 0.0]), np.float32([-nan, inf, -inf, -0.0]), (0, 0, 0)),
        (np.float32([nan, 1, inf, inf, 1]), np.float16([1, inf, -inf, nan, 1.5]), (5, 4, 0.5)),
        (np.float64([1e308]), np.float64([-1e308]), (1, 0, np.finfo("float64").max)),
        (np.float64([1 + 2**-40]), np.float32([1]), (1, 0, 2**-40)),
        (np.array([1.5, nan], bfloat16), np.float16([1.5, nan]), (0, 0, 0)),
        (np.array([448, nan], float8_e4m3fn), np.float32([447, nan]), (1, 0, 1)),
        (np.int64([2**62 + 1]), np.int64([2**62]), (1, 0, 1)),
        (np.int64([2**53 + 1]), np.float64([2**53]), (1, 0, 1)),
        (np.int64([-1]), np.uint64([2**64 - 1]), (1, 0, 2**64)),
        (np.int64([-1]), np.float64([-1 - 2**-50]), (1, 0, 2**-50)),
        (np.int64([1]), np.float32([nan]), (1, 1, 0)),
        (np.uint8([0]), np.uint8([255]), (1, 0, 255)),
        (np.array([True, False]), np.array([True, True]), (1, 0, 1)),
        (np.complex64([3 + 4j, nan, nan + 1j]), np.complex64([0, nan, nan]), (2, 1, 5)),
        (np.array(2.0), np.array(5), (1, 0, 3)),
        (np.zeros((0, 3)), np.zeros((0, 3), "int8"), (0, 0, 0)),
    ],
)
def test_awkward_values(a, b, expected):
    assert compared(a, b) == compared(b, a) == expected


@given(st.integers(-(2**63), 2**63 - 1), st.integers(-2000, 2000), st.booleans())
def test_wide_integers_are_compared_exactly(a, step, as_float):
    b = np.float64([a + step]) if as_float else np.array([abs(a + step)], "uint64")
    exact = abs(a - Fraction(b.item()))
    assert compared(np.int64([a]), b) == (exact != 0, 0, pytest.approx(float(exact), rel=1e-15))


def test_tolerances_are_numpys():
    a = np.random.default_rng(0).normal(size=(300, 4001))  # more than one slab
    b = a * np.random.default_rng(1).normal(1, 0.1, a.shape)
    a[0, :3], b[0, :3] = [nan, inf, 1], [nan, inf, inf]
    for rtol, atol in [(0.1, 0), (0, 0.1), (0.05, 0.01)]:
        beyond = np.sum(~np.isclose(a, b, rtol, atol, equal_nan=True))
        assert compared(a, b, rtol, atol) == (beyond, 1, np.abs(a.flat[3:] - b.flat[3:]).max())


def test_every_kind_of_difference(cli, save):
    ones = np.ones(2, "float32")
    save("a", {"a": ones, "close": ones, "far": [nan, 1.0], "same": ones, "shape": ones})
    save("b", {"b": ones, "close": [1, 1.25], "far": [0, 3.0], "same": ones, "shape": ones[None]})
    status, out, err = cli("diff", "a", "b", "--atol", 0.5)
    assert (status, err) == (1, "")
    assert out.splitlines() == [
        "tensor  difference                             largest",
        "------  -------------------------------------  -------",
        "a       only in A",
        "b       only in B",
        "far     2 of 2 elements, 1 by NaN or infinity        2",
        "shape   [2] in A, [1, 2] in B",
        "",
        "6 tensors: 1 the same, 1 within tolerance, 1 different, 1 of different shapes, "
        "1 only in A, 1 only in B.",
        "The largest difference is 2, in far.",
        "float32 in A is float64 in B, for 1 tensor.",
    ]
    report = cli("diff", "a", "b", "--atol", 0.5, "--json").json
    tensors = report.pop("tensors")
    assert report == {"equal": False, "max_abs_diff": 2}
    statuses = ["only_in_a", "only_in_b", "close", "different", "same", "different_shape"]
    assert [tensor["status"] for tensor in tensors] == statuses
    side = {"shape": [2], "dtype": "float64"}
    counts = {"differing": 2, "non_finite": 1, "max_abs_diff": 2}
    assert tensors[3] == {"name": "far", "status": "different", "a": side, "b": side, **counts}
    assert [tensors[0][key] for key in ("b", *counts)] == [None] * 4


def test_exit_statuses(cli, save):
    save("a", {"w": [1.0, 100.0]})
    path = save("b", {"w": [1.0, 101.0]})
    assert cli("diff", "a", "a") == (0, "1 tensor: 1 the same.\n", "")
    assert cli("diff", "a", "b").status == 1
    assert cli("diff", "a", "b", "--rtol", 0.009).status == 1
    assert cli("diff", "a", "b", "--rtol", 0.01).status == 0
    path.write_bytes(path.read_bytes()[:-8])
    assert cli("diff", "a", "b").status == 2


def test_nothing_to_compare_is_not_agreement(cli, save):
    save("a", {}, format="pt")
    assert cli("diff", "a", "a").status == 2


def test_other_conventions_draw_a_warning(cli, save):
    save("a", {"w": np.eye(2)}, format="pt")
    save("b", {"w": np.eye(2)}, **{"hyperinit.saved_by": "paddle"})
    [line] = cli("diff", "a", "b").err.splitlines()
    assert line.startswith("hyperinit: warning: A was saved by torch and B by paddle")

"""Quantile functions as tables of polynomials, one per halving of the tail probability.

Row ``r`` at ``x`` in [0, 1] stands for the tail probability ``(2 - x) / 2**(r + 2)``. Tables are
worked out in decimal arithmetic, far beyond the precision that is kept, so no platform's libm has
a say in them. They are laid out ``[power, row]``.
"""

from __future__ import annotations

import decimal
import functools
import threading
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import ParamSpec

import numpy as np

from hyperinit.core.dtypes import Array

ROWS = 32
# Where each polynomial is exact, in 64ths: Chebyshev's extrema, rounded. They include both ends,
# so neighbouring rows meet.
_QUANTILE_NODES = (0, 6, 22, 42, 58, 64)
_ERFINV_NODES = (0, 2, 9, 20, 32, 44, 55, 62, 64)
_GRID = 2**40
_CONTEXT = decimal.Context(
    prec=57,
    rounding=decimal.ROUND_HALF_EVEN,
    Emin=-999_999,
    Emax=999_999,
    traps=[decimal.InvalidOperation, decimal.DivisionByZero, decimal.Overflow],
)
_NEGLIGIBLE = Decimal("1e-38")
# Newton's method squares the error, so a step this small leaves about 1e-31.
_LAST_STEP = Decimal("1e-16")
_Arguments = ParamSpec("_Arguments")


def _once(function: Callable[_Arguments, Array]) -> Callable[_Arguments, Array]:
    """Cache a table. It takes milliseconds of Python, so only one thread of a pool works it out."""
    cached: Callable[..., Array] = functools.lru_cache(maxsize=1024)(function)
    lock = threading.Lock()

    def locked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Array:
        with lock, decimal.localcontext(_CONTEXT):
            return cached(*args, **kwargs)

    return locked


@_once
def quantile_table(slope: float, curvature: float, low: float, high: float) -> Array:
    """Upper quantiles of the density ``exp(-slope * y - curvature * y**2 / 2)`` on [low, high].

    The density must peak at 0, and the caller scales ``y`` so that its spread is about 1.
    """
    return _tabulate(_Density(slope, curvature, low, high).quantile, _QUANTILE_NODES)


@_once
def erfinv_table() -> Array:
    """``erfinv(v) / v``, where ``1 - v`` is twice the tail probability."""
    density = _Density(0, 2, -np.inf, np.inf)

    def ratio(tail: Decimal) -> Decimal:
        value = 1 - 2 * tail
        return density.quantile(tail) / value if value else density.total / 2

    return _tabulate(ratio, _ERFINV_NODES)


class _Density:
    """A point that walks along the density and keeps count of the mass between 0 and itself."""

    def __init__(self, slope: float, curvature: float, low: float, high: float) -> None:
        self.slope, self.curvature = Decimal(slope), Decimal(curvature)
        self.above = self._mass_to(Decimal(high))
        self.total = self.above - self._mass_to(Decimal(low))
        self._restart()

    def quantile(self, tail: Decimal) -> Decimal:
        """The point with this share of the mass above it, by Newton's method from the last one."""
        goal = self.above - tail * self.total
        while abs(step := (goal - self.mass) / self.height) > _LAST_STEP:
            self._walk(step)
        return self.point + step

    def _restart(self) -> None:
        self.point, self.mass, self.height = Decimal(0), Decimal(0), Decimal(1)

    def _mass_to(self, bound: Decimal) -> Decimal:
        self._restart()
        while abs(bound - self.point) > _NEGLIGIBLE and self.height > _NEGLIGIBLE:
            self._walk(max(Decimal(-1), min(bound - self.point, Decimal(1))))
        return self.mass

    def _walk(self, step: Decimal) -> None:
        """Sum the density's Taylor series, and that of its integral."""
        linear = -(self.slope + self.curvature * self.point) * step
        square = -self.curvature * step * step
        previous, term, height, area, order = Decimal(0), Decimal(1), Decimal(1), Decimal(1), 1
        while abs(term) > _NEGLIGIBLE or abs(previous) > _NEGLIGIBLE:
            previous, term = term, (linear * term + square * previous) / order
            order += 1
            height += term
            area += term / order
        self.point += step
        self.mass += self.height * area * step
        self.height *= height


def _tabulate(function: Callable[[Decimal], Decimal], nodes: Sequence[int]) -> Array:
    xs = [Decimal(node) / 64 for node in nodes]
    rows = [_interpolate(xs, [function((2 - x) / 2 ** (r + 2)) for x in xs]) for r in range(ROWS)]
    on_grid = [[round(coefficient * _GRID) / _GRID for coefficient in row] for row in rows]
    return np.array(on_grid, np.float32).T.copy()


def _interpolate(xs: Sequence[Decimal], ys: Sequence[Decimal]) -> list[Decimal]:
    """The polynomial through these points, lowest power first: Newton's form, multiplied out."""
    terms, degree = list(ys), len(xs) - 1
    for order in range(1, degree + 1):
        for i in range(degree, order - 1, -1):
            terms[i] = (terms[i] - terms[i - 1]) / (xs[i] - xs[i - order])
    for order in reversed(range(degree)):
        for i in range(order, degree):
            terms[i] -= xs[order] * terms[i + 1]
    return terms

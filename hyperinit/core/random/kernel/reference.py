"""The stream in NumPy: what every kernel must equal, and what serves where none was built."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hyperinit.core.dtypes import Array
from hyperinit.core.layout.boxes import index_of, slabs
from hyperinit.core.random.kernel.tables import ROWS, erfinv_table
from hyperinit.core.random.kernel.transform import Transform
from hyperinit.core.random.stream import Key

# Elements at a time. It bounds the temporaries, and keeps them in the cache.
_PIECE = 1 << 15
_WORD = 0xFFFFFFFF


def philox(counter: Sequence[Array], key: Sequence[int]) -> Array:
    """Philox4x32-10 of four uint64 arrays of 32-bit words. The result's words are its last axis."""
    (x0, x1, x2, x3), (k0, k1) = counter, key
    for _ in range(10):
        p0, p1 = x0 * 0xD2511F53, x2 * 0xCD9E8D57
        x0, x1, x2, x3 = (p1 >> 32) ^ x1 ^ k0, p1 & _WORD, (p0 >> 32) ^ x3 ^ k1, p0 & _WORD
        k0, k1 = (k0 + 0x9E3779B9) & _WORD, (k1 + 0xBB67AE85) & _WORD
    return np.stack([x0, x1, x2, x3], axis=-1).astype(np.uint32)


def words_at(key: Key, positions: Array) -> Array:
    """The word at each of a flat array of uint64 positions."""
    blocks = positions >> 2
    # Neighbours mostly share a block, which is then computed once.
    is_new = np.concatenate([[True], blocks[1:] != blocks[:-1]])
    blocks = blocks[is_new]
    upper = [np.array([word], np.uint64) for word in key.words[2:]]
    words = philox([blocks & _WORD, blocks >> 32, *upper], key.words[:2])
    places: Array = (np.cumsum(is_new) - 1) * 4 + (positions & 3).astype(np.intp)
    return words.ravel()[places]


def values_of(transform: Transform, words: Array) -> Array:
    signed = words.view(np.int32)
    if transform.upper is None or transform.lower is None:
        y = (signed >> 7 | 1).astype(np.float32) * np.float32(2**-24)
    else:
        twice_tail = np.abs((signed | 1).astype(np.float32)) * np.float32(2**-31)
        both = np.concatenate([transform.upper, -transform.lower], axis=1)
        y = _evaluate(both, twice_tail, first_row=signed >> 31 & ROWS)
    values = y * np.float32(transform.scale) + np.float32(transform.shift)
    return np.clip(values, np.float32(transform.low), np.float32(transform.high))


def _evaluate(table: Array, twice_tail: Array, first_row: Array | int = 0) -> Array:
    """A float's exponent picks the row, and its mantissa is the place within it."""
    distance = 0x3F800000 - twice_tail.view(np.int32)
    rows = ((distance >> 23 & ROWS - 1) + first_row).astype(np.intp)
    x = (distance & 0x7FFFFF).astype(np.float32) * np.float32(2**-23)
    y: Array = table[-1].take(rows)
    for coefficients in table[-2::-1]:
        y = y * x + coefficients.take(rows)
    return y


def draw(transform: Transform, key: Key, out: Array, offset: int, strides: Sequence[int]) -> None:
    for box in slabs(out.shape, _PIECE):
        positions = np.array([offset], np.uint64)
        for span, stride in zip(box, strides, strict=True):
            steps = np.arange(span.start, span.stop, dtype=np.uint64) * np.uint64(stride)
            positions = np.add.outer(positions, steps).ravel()
        piece = out[index_of(box)]
        with np.errstate(all="ignore"):
            piece[...] = values_of(transform, words_at(key, positions)).reshape(piece.shape)


def erfinv(values: Array, out: Array) -> None:
    """Both arrays are flat."""
    for start in range(0, values.size, _PIECE):
        piece = values[start : start + _PIECE]
        with np.errstate(all="ignore"):
            rest = np.float32(1) - np.abs(piece)
            ratio = np.where(rest > 0, _evaluate(erfinv_table(), rest), np.float32(np.inf))
            out[start : start + _PIECE] = np.where(rest >= 0, ratio * piece, np.float32(np.nan))

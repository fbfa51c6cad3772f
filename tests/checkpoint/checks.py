"""What the tests of every format check."""

import re

import numpy as np
import pytest

import hyperinit
from hyperinit.core.errors import CheckpointError

LFS_POINTER = (
    b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9000\n"
)
HTML_PAGE = b"\n<!DOCTYPE html>\n<html><body><h1>403 Forbidden</h1></body></html>\n"
STAND_INS = [(LFS_POINTER, "git lfs pull"), (HTML_PAGE, "HTML"), (b"", "is empty")]


def assert_same(stored, expected):
    actual, expected = np.asarray(stored), np.asarray(expected)
    assert (stored.shape, stored.dtype) == (expected.shape, expected.dtype)
    assert actual.shape == expected.shape
    assert actual.tobytes() == expected.tobytes()


def assert_holds(checkpoint, expected):
    """These tensors and no others, bit for bit: whole, transposed and in random slices."""
    assert sorted(checkpoint) == sorted(expected)
    random = np.random.default_rng(0)
    for name, array in expected.items():
        assert_same(checkpoint[name], array)
        assert_same(checkpoint[name].T, array.T)
        for _ in range(4):
            index = tuple(
                slice(*sorted(random.integers(0, size + 1, 2)), random.integers(1, 3))
                for size in array.shape
            )
            assert_same(checkpoint[name][index], array[index])


def assert_refused(path, *words, **options):
    """Opening fails with a message that has all of these words."""
    pattern = "(?s)" + "".join(f"(?=.*{re.escape(str(word))})" for word in words)
    with pytest.raises(CheckpointError, match=pattern):
        hyperinit.open_checkpoint(path, **options)


def overwrite(file, data):
    file.unlink()  # MindSpore makes its files read-only.
    file.write_bytes(data)


def assert_notices_bad_file(path, file):
    """Opening ``path`` names ``file`` and the cause, if that is cut off or a stand-in."""
    good = file.read_bytes()
    for data, cause in [*STAND_INS, (good[:-8], "cut off"), (good[: len(good) // 2], "cut off")]:
        overwrite(file, data)
        assert_refused(path, file.name, cause)
    overwrite(file, good)

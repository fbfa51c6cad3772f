"""The stream is permanent. If a test here fails, the code is wrong, not the expected value."""

import hashlib
import math

import numpy as np
import pytest

from hyperinit.core.random import kernel
from hyperinit.core.random.kernel import reference
from hyperinit.core.random.kernel.normal_table import NORMAL_TABLE
from hyperinit.core.random.kernel.tables import quantile_table
from hyperinit.core.random.stream import Normal, TruncatedNormal, Uniform, derive_key

KEY = derive_key(0, "weight", 0)


def as_hex(array):
    return " ".join(f"{word:08x}" for word in array.view(np.uint32).ravel())


def digest(array):
    return hashlib.sha256(array.astype("<f4")).hexdigest()[:16]


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ([0] * 4, [0] * 2, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        ([0xFFFFFFFF] * 4, [0xFFFFFFFF] * 2, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0xA4093822, 0x299F31D0],
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
)
def test_philox_gives_its_authors_vectors(counter, key, expected):
    assert as_hex(reference.philox(np.array(counter, np.uint64)[:, None], key)) == expected


@pytest.mark.parametrize(
    ("distribution", "pairs", "hashed"),
    [
        (
            Uniform(-1, 1),
            "bec0b42e 3f73c45f 3da250b8 3f538807 be806f1a be486454",
            "b01c208aeb2a56a9",
        ),
        (
            Normal(0, 0.02),
            "bc90eeea 3a9d171d 3d0fc564 3b8fd2bc bcbc22ea bcd3fede",
            "2f9f566e6ecd7bf0",
        ),
        (
            TruncatedNormal(0, 1, -2, 2),
            "bf554abc 3d6a45e5 3fc66547 3e565826 bf88ded8 bf98e4ac",
            "06f4ea4499c62248",
        ),
        (
            TruncatedNormal(1, 0.5, 3, math.inf),
            "404191f5 4045833f 4056a23b 40468aff 404102e3 4040c715",
            "f145945cd6e8e82c",
        ),
    ],
)
def test_draws_never_change(variant, distribution, pairs, hashed):
    out = np.empty((3, 2), np.float32)
    for pair, offset in zip(out, (0, 2**32 - 1, 2**34 - 1), strict=True):
        kernel.draw(distribution, KEY, pair, offset, (1,))
    assert as_hex(out) == pairs

    out = np.empty(2**18, np.float32)
    kernel.draw(distribution, KEY, out, 2**34 - 2**17, (1,))
    assert digest(out) == hashed


def test_erfinv_never_changes(variant):
    assert as_hex(kernel.erfinv(np.float32([0.001, 0.5, 0.999]))) == "3a6851b4 3ef430fe 4014e993"
    values = np.concatenate([np.arange(-(2**16), 2**16 + 1) / 2**16, 1 - np.arange(4096) / 2**24])
    assert digest(kernel.erfinv(values.astype(np.float32))) == "ce73082eec426b03"


def test_the_written_table_is_the_derived_one():
    assert as_hex(NORMAL_TABLE) == as_hex(quantile_table(0.0, 1.0, -math.inf, math.inf))

import dataclasses
import math

import numpy as np
import pytest

from hyperinit.core.errors import UsageError
from hyperinit.core.random.stream import Normal, TruncatedNormal, Uniform, derive_key


def test_keys_never_change():
    key = derive_key(0, "weight", 0)
    assert key.words == (0x53A98A10, 0x1314898B, 0x2228A9B2, 0xDD2E0F8D)
    assert key.seed == 687437508875961608
    assert derive_key(-(2**70), "é.0", 17).digest.hex() == "dbac12995ee3fcaeaeda60c005f2762a"


def test_no_field_of_a_key_can_pass_for_another():
    seeds = [0, 1, -1, 0x11, 2**64, 2**64 + 1, 10**5000]
    names = ["", "1", "11", "\0", "\ud800"]
    keys = [derive_key(s, n, k) for s in seeds for n in names for k in (0, 1, 0x11)]
    assert len(set(keys)) == len(keys)
    assert all(0 <= key.seed < 2**63 for key in keys)


def test_a_numpy_integer_is_the_same_seed():
    assert derive_key(np.int64(-7), "w", 0) == derive_key(-7, "w", 0)


def test_distributions_are_values():
    assert len({Normal(0, 1), Normal(0.0, 1.0), Uniform(0, 1)}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        Normal(0, 1).std = 2


def test_distributions_print_briefly():
    assert str(Normal(0.0, 0.02)) == "normal(0, 0.02)"
    assert str(Uniform(-0.5, 0.5)) == "uniform(-0.5, 0.5)"
    assert str(TruncatedNormal(0, 1, -2, math.inf)) == "truncated_normal(0, 1, -2, inf)"


@pytest.mark.parametrize(
    ("kind", "parameters"),
    [
        (Uniform, (1, 0)),
        (Uniform, (0, math.inf)),
        (Uniform, (math.nan, 1)),
        (Uniform, (-1e39, 0)),
        (Normal, (0, -1)),
        (Normal, (0, math.nan)),
        (Normal, (0, math.inf)),
        (Normal, (math.nan, 1)),
        (TruncatedNormal, (0, -1, -2, 2)),
        (TruncatedNormal, (0, 1, 2, -2)),
        (TruncatedNormal, (0, 1, math.nan, 2)),
        (TruncatedNormal, (0, 1, -2, math.nan)),
        (TruncatedNormal, (0, 1, math.inf, math.inf)),
    ],
)
def test_impossible_parameters_are_refused(kind, parameters):
    with pytest.raises(UsageError, match="Cannot draw"):
        kind(*parameters)

"""The comparison catches planted faults and raises no false alarm, on arrays alone."""

from dataclasses import replace

import numpy as np
import pytest

from zoo.cases import Tensor
from zoo.compare import CONVICTING_BUILDS, CONVICTION, SUSPICION, differences


def model(seed):
    random = np.random.default_rng(seed)
    arrays = {
        "table": random.normal(0, 0.02, (64, 32)),
        "fused": random.uniform(-1, 1, (96, 32)),
        "other": random.normal(0, 0.02, (64, 32)),
        "bias": random.normal(0, 1, 32),
        "norm": np.ones(32),
        "coins": random.random((16, 16)) < 0.1,
        "repeated": np.tile(random.normal(0, 1, 8), (64, 1)),
        "shifted": random.normal(0, 1, (32, 32)) + random.normal(0, 1),
    }
    arrays["table"][3] = 0
    arrays["fused"][64:] *= 0.5
    arrays["copy"] = arrays["bias"].copy()
    build = {name: Tensor(a.astype("f4"), "float32", True, name) for name, a in arrays.items()}
    return build | {"head": build["table"]}


def faults(plant=lambda build, random: None, start=0):
    """As the sweep decides: three builds must raise a suspicion, and fresh ones confirm it."""
    for count, chance in ((3, SUSPICION), (CONVICTING_BUILDS, CONVICTION)):
        start += 2 * count
        ours = [model(start + n) for n in range(count)]
        for n, build in enumerate(ours):
            plant(build, np.random.default_rng([start, n]))
        found = differences([model(start - 1 - n) for n in range(count)], ours, chance)
        if not found:
            break
    return found


def test_equal_code_raises_no_alarm():
    assert not any(faults(start=start) for start in range(0, 3000, 100))


@pytest.mark.parametrize(
    ("name", "index", "values"),
    [
        pytest.param("other", ..., lambda old, r: old * 1.1, id="std off by a tenth"),
        pytest.param("other", ..., lambda old, r: old + 0.003, id="mean"),
        pytest.param("bias", ..., lambda old, r: old * 3, id="std of a small tensor"),
        pytest.param("table", 3, lambda old, r: r.normal(0, 0.02, 32), id="lost padding row"),
        pytest.param("other", 5, lambda old, r: 0, id="extra padding row"),
        pytest.param("fused", slice(64, 96), lambda old, r: old * 2, id="lost scaling of a block"),
        pytest.param("fused", (..., 7), lambda old, r: old * 3, id="scaled column"),
        pytest.param("norm", 9, lambda old, r: 1 + 2**-23, id="last bit of a constant"),
        pytest.param("other", 9, lambda old, r: np.nan, id="NaN"),
        pytest.param("copy", ..., lambda old, r: r.normal(0, 1, 32), id="copies that differ"),
        pytest.param(
            "other", ..., lambda old, r: r.uniform(-1, 1, old.shape) * 0.0346, id="uniform"
        ),
        pytest.param("other", ..., lambda old, r: old.clip(-0.045, 0.045), id="lost tails"),
        pytest.param("other", slice(2), lambda old, r: old[0], id="duplicated row"),
    ],
)
def test_wrong_values_are_caught(name, index, values):
    def plant(build, random):
        build[name].values[index] = values(build[name].values[index], random)

    assert name in faults(plant)


def test_two_tensors_from_one_draw_are_caught():
    def plant(build, random):
        build["other"].values[4:] = build["table"].values[4:]

    assert "repeat" in faults(plant)["other"]


@pytest.mark.parametrize(
    "change",
    [
        {"values": None},
        {"values": np.zeros((32, 64))},
        {"dtype": "float16"},
        {"trainable": False},
        {"identity": "untied"},
        {"kind": "buffer"},
    ],
    ids=["deferred", "shape", "dtype", "frozen", "untied", "kind"],
)
def test_a_wrong_structure_is_caught(change):
    found = faults(lambda build, _: build.update(head=replace(build["head"], **change)))
    assert list(found) == ["head"]


def test_a_missing_tensor_is_caught():
    assert faults(lambda build, _: build.pop("norm")) == {"norm": "is missing"}

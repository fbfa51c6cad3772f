"""A dtype for each name, and casts that overflow."""

import re

import numpy as np
import pytest

from hyperinit import HyperinitError, HyperinitWarning, init_empty_weights, load, materialize
from hyperinit.plugins import Constant, Draw, Normal
from tests.checkpoint.loading.toys import drawn, model_for, numbers
from tests.toy import Model

pytestmark = pytest.mark.usefixtures("_toy")


@pytest.mark.parametrize("loading", [False, True])
def test_the_first_pattern_wins_and_the_rest_keep_their_own(loading):
    tied = drawn(2)
    model = Model(
        {
            "a.norm": drawn(2),
            "a.weight": drawn(2),
            "a.table": drawn(2, kind="buffer"),
            "a.count": Constant((2,), "int64", 1),
            "b.weight": drawn(2, dtype="float64"),
            "c": tied,
            "d": tied,
        }
    )
    dtype = {"*.norm": "float32", "a.*": "bfloat16", "d": np.float16}
    if loading:
        load(model, dict.fromkeys(model.tensors, numbers(2, dtype="int64")), dtype=dtype)
    else:
        materialize(model, seed=0, dtype=dtype)
    expected = ["float32", "bfloat16", "float32", "int64", "float64", "float16", "float16"]
    assert [model[name].dtype.name for name in model.tensors] == expected


def test_a_pattern_that_matches_nothing_warns():
    with pytest.warns(HyperinitWarning, match="pattern 'norm' matches no"):
        materialize(Model({"a.norm": drawn(2)}), dtype={"norm": "float32", "*": "float16"})


@pytest.mark.parametrize(
    ("dtype", "words"), [({0: "float32"}, "name patterns"), ({"*": "int8"}, "floating-point")]
)
def test_bad_mappings(dtype, words):
    with pytest.raises(HyperinitError, match=words):
        materialize(Model({"a": drawn(2)}), dtype=dtype)


@pytest.mark.parametrize("defer", [False, True])
@pytest.mark.parametrize(
    ("value", "stored", "wanted"),
    [
        (7e4, "float32", "float16"),
        (-7e4, "bfloat16", "float16"),
        (70000, "int64", "float16"),
        (np.finfo("float32").min, "float32", "bfloat16"),
        (1e39, "float64", "float32"),
        (7e4, "float32", "float8_e5m2"),
    ],
)
def test_a_finite_value_that_overflows_warns(value, stored, wanted, defer):
    weights = {"fine": numbers(3), "wide": np.array([0, value, 1], stored)}
    model = Model({name: drawn(3, dtype=wanted) for name in weights})

    def fill():
        load(model, weights, defer=defer)
        materialize(model)

    with pytest.warns(HyperinitWarning, match=f"of 'wide' are too large for {wanted}"):
        fill()
    assert not np.isfinite(model["wide"][1])


@pytest.mark.parametrize(
    "recipe", [Constant((9,), "float32", -1e9), Draw((9,), "float32", Normal(0.0, 1e9))]
)
def test_so_does_an_initial_value(recipe):
    with pytest.warns(HyperinitWarning, match="'w' are too large for float16"):
        materialize(Model({"w": recipe}), seed=0, dtype="float16")


def test_what_was_not_finite_before_is_quiet():
    weights = {"mask": np.float32([-np.inf, np.nan, 65504, -65519])}
    load(model := model_for(weights), weights, dtype="float16")
    np.testing.assert_array_equal(model["mask"], [-np.inf, np.nan, 65504, -65504])


@pytest.mark.backend("torch")
@pytest.mark.parametrize("loading", [False, True])
def test_one_dtype_warns_of_what_t5_keeps_in_float32(tmp_path, loading):
    from transformers import T5Config, T5Model

    config = T5Config(vocab_size=8, d_model=4, d_kv=2, d_ff=8, num_layers=2, num_heads=2)
    T5Model(config).save_pretrained(tmp_path)

    def filled(dtype):
        with init_empty_weights():
            model = T5Model(config)
        load(model, tmp_path, dtype=dtype) if loading else materialize(model, dtype=dtype)
        return {name: each.dtype for name, each in model.named_parameters()}

    mapping = {"*.wo.weight": "float32", "*": "float16"}
    with pytest.warns(HyperinitWarning, match=re.escape(f"pass dtype={mapping}")):
        filled("float16")
    expected = T5Model.from_pretrained(tmp_path, dtype="float16").named_parameters()
    assert filled(mapping) == {name: each.dtype for name, each in expected}

"""What `load` does where a checkpoint and a model differ."""

import ml_dtypes
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hyperinit import HyperinitError, HyperinitWarning, Mesh, Shard, ShardPlan, load, materialize
from hyperinit.plugins import Constant, Draw, Normal, Unknown
from tests.checkpoint.loading.toys import assert_holds, drawn, is_untouched, model_for, numbers
from tests.toy import Model, Tensor, ToyBackend

pytestmark = pytest.mark.usefixtures("_toy")

WEIGHTS = {"body.weight": numbers(4, 2), "head.weight": numbers(3, 2), "head.bias": numbers(3)}
BODY = {"body.weight": WEIGHTS["body.weight"]}
FLOAT8 = ml_dtypes.float8_e4m3fn


def test_all_problems_are_reported_together_and_nothing_is_written():
    model = model_for({**WEIGHTS, "fine": numbers(2)})
    stored = {
        "fine": numbers(2),
        "body.weight": numbers(5, 2),
        "head.weight": numbers(3, 2, dtype="int8"),
        "stray": numbers(1),
    }
    with pytest.raises(HyperinitError) as caught:
        load(model, stored, unexpected="error")
    assert isinstance(caught.value, ValueError)
    for words in ("(4, 2) in the model, and (5, 2)", "is int8", "lacks 'head.bias'", "'stray'"):
        assert words in str(caught.value)
    assert is_untouched(model)


@pytest.mark.parametrize("stored", [{}, {"other": numbers(1)}])
def test_matching_no_name_is_always_an_error(stored):
    with pytest.raises(HyperinitError, match="No name"):
        load(model_for(WEIGHTS), stored, missing="init", unexpected="ignore", seed=0)


def test_unexpected_tensors_warn_unless_ignored():
    with pytest.warns(HyperinitWarning, match=r"'head\.weight', 'head\.bias'") as warned:
        load(model_for(BODY), WEIGHTS)
    assert warned[0].filename == __file__
    report = load(model_for(BODY), WEIGHTS, unexpected="ignore")
    assert report.unexpected == ["head.weight", "head.bias"]
    assert repr(report) == "<LoadReport: 1 loaded, 2 unexpected, 0 bytes read>"


def test_patterns_choose_policies_and_a_later_call_fills_what_was_skipped():
    reference = materialize(model_for(WEIGHTS), seed=3)
    model = model_for(WEIGHTS)
    with pytest.raises(HyperinitError, match=r"lacks 'head\.bias'\."):
        load(model, BODY, missing={"*.weight": "init"}, seed=3)
    report = load(model, BODY, missing={"*.weight": "init", "head.*": "skip"}, seed=3)
    assert (report.loaded, report.initialized) == (["body.weight"], ["head.weight"])
    assert (report.missing, model["head.bias"]) == (["head.weight", "head.bias"], None)
    materialize(model, seed=3)
    assert_holds(model, {**{name: reference[name] for name in WEIGHTS}, **BODY})


def test_a_mismatched_tensor_is_initialised():
    reference, model = materialize(model_for(WEIGHTS), seed=3), model_for(WEIGHTS)
    stored = {**WEIGHTS, "head.bias": numbers(2, 2)}
    with pytest.raises(HyperinitError, match=r"\(3,\) in the model, and \(2, 2\)"):
        load(model, stored, mismatched="overlap", seed=3)
    report = load(model, stored, mismatched={"head.*": "init"}, seed=3)
    assert report.mismatched == report.initialized == ["head.bias"]
    assert_holds(model, {**WEIGHTS, "head.bias": reference["head.bias"]})


sizes = st.tuples(st.integers(0, 6), st.integers(1, 6))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(sizes, sizes, st.integers(0, 5), st.integers(0, 6))
def test_overlap_is_the_common_corner_over_the_reference(shape, stored_shape, rank, first):
    stored = numbers(*stored_shape, start=100)
    expected = materialize(Model({"w": drawn(*shape)}), seed=1)["w"]
    corner = tuple(slice(min(pair)) for pair in zip(shape, stored_shape, strict=True))
    expected[corner] = stored[corner]
    segments = (min(first, shape[1]), shape[1] - min(first, shape[1]))
    segments = segments if shape[1] == stored_shape[1] else None
    plan = ShardPlan(Mesh(a=3, b=2), {"w": [Shard(0), Shard(1, segments)]}, rank)
    model, oracle = Model({"w": drawn(*shape)}), Model({"w": drawn(*shape)})
    load(model, {"w": stored}, plan=plan, mismatched="overlap", seed=1)
    load(oracle, {"w": expected}, plan=plan)
    assert_holds(model, {"w": oracle["w"]})


def test_overlap_keeps_the_rest_of_a_real_tensor():
    model = Model({"w": numbers(4)})
    report = load(model, {"w": numbers(2, start=10)}, mismatched="overlap")
    assert report.loaded == report.initialized == report.mismatched == ["w"]
    load(model, {"w": numbers(3, start=20)}, mismatched="overlap", mode="add")
    assert model["w"].tolist() == [30, 32, 24, 3]


def test_a_seed_is_needed_only_for_random_recipes(monkeypatch):
    def build():
        ones = Constant((4,), "float32", 1)
        return Model({"w": drawn(4), "norm": ones, "v": drawn(4)})

    monkeypatch.setattr(ToyBackend, "seed", lambda self: pytest.fail("A seed was taken."))
    plan = ShardPlan(Mesh(tp=2), {"*": Shard(0)}, 0)
    load(build(), {"w": numbers(4), "v": numbers(9)}, missing="init", mismatched="overlap")
    load(build(), {"w": numbers(4), "v": numbers(4)}, missing="init", plan=plan)
    with pytest.raises(HyperinitError, match="same seed"):
        load(model := build(), {"w": numbers(4)}, missing="init", plan=plan)
    assert is_untouched(model)


def with_table(recipe):
    return Model({"w": drawn(2), "table": Tensor(recipe, kind="buffer", persistent=False)})


def test_a_buffer_that_is_not_persistent_comes_from_its_recipe():
    model = with_table(Constant((2,), "float32", 5))
    report = load(model, {"w": numbers(2), "table": numbers(7)})
    assert (model["table"].tolist(), report.loaded, report.unexpected) == ([5, 5], ["w"], [])


def test_a_random_buffer_that_is_not_persistent_warns_without_a_seed():
    random, stored = Draw((2,), "float32", Normal(0.0, 1.0)), {"w": numbers(2)}
    with pytest.warns(HyperinitWarning, match="'table' will get new random values"):
        load(with_table(random), stored)
    load(model := with_table(random), stored, seed=0)
    assert model["table"].tolist() == materialize(with_table(random), seed=0)["table"].tolist()


def test_a_buffer_without_a_recipe_is_loaded_skipped_or_refused():
    unknown, stored = Unknown((2,), "float32", "has no recipe."), {"w": numbers(2)}
    with pytest.raises(HyperinitError, match="'table' has no recipe"):
        load(model := with_table(unknown), stored)
    assert is_untouched(model)
    assert load(model, stored, missing="skip").missing == ["table"]
    load(model, {**stored, "table": numbers(2, start=5)})
    assert model["table"].tolist() == [5, 6]


@pytest.mark.parametrize(
    ("stored", "wanted", "beside", "words"),
    [
        ("int8", "float32", None, "is int8, so it is quantised"),
        ("int32", "bfloat16", None, "is int32, so it is quantised"),
        (FLOAT8, "bfloat16", "fc.scale", "is quantised.*fc.scale"),
        (FLOAT8, FLOAT8, "fc.weight._scale", "is quantised.*_scale"),
        ("int8", "int8", "fc.SCB", "is quantised.*SCB"),
        ("float32", "int8", None, "would not quantise"),
        ("uint8", "int8", None, "would not quantise"),
        ("complex64", "float32", None, "imaginary"),
    ],
)
def test_a_cast_that_loses_the_meaning_is_refused(stored, wanted, beside, words):
    model = Model({"fc.weight": Constant((4,), wanted, 0)})
    checkpoint = {"fc.weight": numbers(2, dtype=stored), **({beside: numbers(1)} if beside else {})}
    with pytest.raises(HyperinitError, match=rf"'fc\.weight' .*{words}"):
        load(model, checkpoint, mismatched="init", unexpected="ignore")


@pytest.mark.parametrize(
    ("stored", "wanted", "kind"),
    [
        (FLOAT8, "float32", "parameter"),
        ("int64", "float32", "parameter"),
        (">f4", "float32", "parameter"),
        ("int8", "int8", "parameter"),
        ("float32", "bool", "buffer"),
        ("uint8", "float32", "buffer"),
        ("float16", "int64", "buffer"),
    ],
)
def test_other_casts_are_made(stored, wanted, kind):
    model = Model({"x": Tensor(Constant((3,), wanted, 0), kind=kind)})
    load(model, {"x": numbers(3, dtype=stored)})
    assert_holds(model, {"x": numbers(3, dtype=wanted)})


def test_a_model_that_takes_the_scales_loads_quantised_weights():
    stored = {"fc.weight": numbers(3, dtype=FLOAT8), "fc.weight_scale": numbers(1)}
    load(model := model_for(stored), stored)
    assert_holds(model, stored)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"missing": "overlap"}, "missing must be one of"),
        ({"missing": ["head.*"]}, "missing must be one of"),
        ({"missing": {0: "init"}}, "name patterns"),
        ({"mismatched": {"*": "skip"}}, "mismatched must be one of"),
        ({"unexpected": False}, "unexpected must be one of"),
        ({"mode": "sub"}, "mode must be one of"),
        ({"saved_by": "pytorch"}, "saved_by must be one of.*'torch'"),
        ({"seed": 0.5}, "seed must be an integer"),
        ({"device": "meta"}, "no real device"),
        ({"checkpoint": [1]}, "a path, a URL or a mapping"),
        ({"model": "gpt2"}, "Expected a model"),
    ],
)
def test_bad_arguments_are_explained(options, words):
    with pytest.raises(HyperinitError, match=words):
        load(**{"model": model_for(WEIGHTS), "checkpoint": WEIGHTS, **options})

"""`load` of a training state, without a framework: NumPy arrays, toy models and plain values."""

import copy
from collections import namedtuple
from types import MappingProxyType

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from hyperinit import HyperinitWarning, Mesh, Shard, ShardPlan, load, open_checkpoint
from hyperinit.plugins import Constant
from tests import toy
from tests.toy import Model, Tensor


@pytest.fixture
def toys(monkeypatch):
    toy.register(monkeypatch)


class Counter:
    def __init__(self, count=0):
        self.count = count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def deferred(*names, shape=(2,)):
    return Model({name: Constant(shape, "float64", 9) for name in names})


LEAVES = st.one_of(
    st.integers(),
    st.text(max_size=2),
    st.lists(st.floats(allow_nan=False), max_size=2),
    st.lists(st.integers(1, 9), max_size=3).map(np.array),
)
KEYS = st.sampled_from(["a", "b", "model", "state_dict", 0, 1])
TREES = st.recursive(
    LEAVES,
    lambda inner: (
        st.dictionaries(KEYS, inner, max_size=3)
        | st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
    ),
    max_leaves=10,
)


def blank(tree):
    if isinstance(tree, dict):
        return {key: blank(each) for key, each in tree.items()}
    if isinstance(tree, list | tuple):
        return type(tree)(map(blank, tree))
    return np.zeros_like(tree) if isinstance(tree, np.ndarray) else None


@settings(max_examples=150)
@given(st.dictionaries(KEYS, TREES, min_size=1, max_size=3))
def test_any_nesting_comes_back(saved):
    state = blank(saved)
    report = load(state, saved, unexpected="error")
    np.testing.assert_equal(state, saved)
    assert repr(state) == repr(saved)  # Tuples stay tuples, and keys keep their types.
    assert report.missing == report.mismatched == []


def test_tensors_are_written_in_place_and_plain_values_replaced():
    Pair = namedtuple("Pair", ["values", "position"])
    values, counter, rates = np.zeros(2, "float32"), Counter(), [0.5]
    state = {"pair": Pair(values, 0), "counter": counter, 3: {"rates": None}}
    saved = {"pair.0": np.ones(2), "pair.1": 7, "counter": {"count": 2}, "3": {"rates": rates}}
    report = load(state, saved)
    assert state["pair"].values is values
    assert (values.tolist(), state["pair"].position, counter.count) == ([1, 1], 7, 2)
    assert state[3]["rates"] == rates
    assert state[3]["rates"] is not rates
    assert sorted(report.loaded) == ["3.rates", "counter.count", "pair.0", "pair.1"]


def test_a_number_and_a_tensor_of_one_value_stand_for_each_other():
    state = {"step": 0, "rate": np.zeros(())}
    load(state, {"step": np.array([5]), "rate": 0.5})
    assert repr(state) == repr({"step": 5, "rate": np.array(0.5)})


def test_a_list_or_an_object_can_be_the_whole_state():
    load(counter := Counter(), {"count": 4})
    load(numbers := [0, 0], {"0": 1, "1": 2})
    assert (counter.count, numbers) == (4, [1, 2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"moment": np.ones(3)}, r"'moment' has shape \(2,\)"),
        ({"moment": "text"}, "'moment' is a tensor"),
        ({"moment": None, "counter": None}, "lacks 'moment', 'counter.count'"),
        ({"step": np.ones(2)}, "'step' is a plain value"),
        ({"fresh": {"0": {"moment": np.ones(2)}}}, "'fresh' is {}.*put the optimizer itself"),
        ({"ema": {"w": np.ones(3)}}, r"In 'ema': 'w' has shape \(2,\)"),
        ({"ema": None}, "lacks 'ema.w'"),
        ({"other": 1}, "no place for the checkpoint's 'other'"),
    ],
)
def test_a_misfit_anywhere_changes_nothing(toys, change, message):
    weights = {"w": np.ones(2)}
    good = {"net": weights, "ema": weights, "moment": np.ones(2), "step": 1, "counter.count": 1}
    state = {"net": deferred("w"), "ema": deferred("w"), "moment": np.zeros(2), "step": 0}
    state |= {"counter": Counter(), "fresh": {}}
    bad = {k: v for k, v in (good | change).items() if change.get(k.split(".")[0], 1) is not None}
    with pytest.raises(ValueError, match=f"(?s)state, which is unchanged.*{message}"):
        load(state, bad, unexpected="error")
    assert state["net"]["w"] is state["ema"]["w"] is None
    assert (state["moment"].any(), state["step"], state["counter"].count) == (False, 0, 0)
    load(state, good)
    assert state["net"]["w"].all()
    assert (state["moment"].all(), state["step"], state["counter"].count) == (True, 1, 1)


def test_policies_and_the_report_use_the_states_names(toys):
    state = {"net": deferred("w", "head"), "grown": np.zeros(3), "new": 0, "odd": 0}
    saved = {"net": {"w": np.ones(2)}, "grown": np.ones(2), "odd": np.ones(2), "old": 1}
    with pytest.warns(HyperinitWarning, match="no place for the checkpoint's 'old'"):
        report = load(
            state,
            saved,
            missing={"net.head": "init", "new": "skip"},
            mismatched={"grown": "overlap", "odd": "init"},
        )
    assert (state["net"]["head"].tolist(), state["grown"].tolist()) == ([9, 9], [1, 1, 0])
    assert {name: sorted(each) for name, each in vars(report).items() if name != "bytes_read"} == {
        "loaded": ["grown", "net.w"],
        "initialized": ["grown", "net.head", "odd"],
        "missing": ["net.head", "new"],
        "mismatched": ["grown", "odd"],
        "unexpected": ["old"],
    }


def test_a_model_that_is_missing_as_a_whole(toys):
    state, saved = {"net": deferred("w"), "ema": deferred("w", "b")}, {"net": {"w": np.ones(2)}}
    with pytest.raises(ValueError, match=r"lacks 'ema\.w'"):
        load(state, saved, missing={"ema.b": "skip"})
    assert load(state, saved, missing={"ema.*": "init"}).initialized == ["ema.w", "ema.b"]
    assert (state["net"]["w"].tolist(), state["ema"]["w"].tolist()) == ([1, 1], [9, 9])


def test_names_are_never_guessed():
    with pytest.raises(ValueError, match=r"(?s)lacks 'moment'.*'optimizer\.moment'"):
        load({"moment": np.zeros(2)}, {"optimizer": {"moment": np.ones(2)}})


@pytest.mark.parametrize("opened", [str, open_checkpoint])
def test_without_a_model_rename_and_a_plan_apply_to_the_state(tmp_path, opened):
    save_file({"optim.moment": np.arange(4.0)}, tmp_path / "state.safetensors")
    state, plan = {"moment": np.zeros(2)}, ShardPlan(Mesh(tp=2), {"*": Shard(0)}, 1, local=True)
    report = load(state, opened(tmp_path / "state.safetensors"), plan=plan, rename={"": "optim"})
    assert (state["moment"].tolist(), report.bytes_read) == ([2, 3], 16)


def test_with_a_model_they_apply_to_it(toys):
    state = {"net": deferred("0.w", shape=(4,)), "0": {"w": np.zeros(2)}}
    saved = {"net": {"2.w": np.arange(4.0)}, "0": {"w": np.ones(2)}}
    plan = ShardPlan(Mesh(tp=2), {"*": Shard(0)}, 1)
    load(state, saved, plan=plan, rename={"0": "2"}, dtype="float16")
    assert repr(state["net"]["0.w"]) == repr(np.array([2, 3], "float16"))
    assert repr(state["0"]["w"]) == repr(np.ones(2))


def test_a_flat_checkpoint_gives_each_tensor_to_one_model(toys):
    net = deferred("w")
    optimizer = Model({"w": net.tensors["w"], "moment.w": Tensor(np.zeros(2))})
    saved = {"w": np.ones(2), "moment.w": np.full(2, 2.0)}
    with pytest.raises(ValueError, match=r"lacks 'ema\.w'"):
        load({"net": net, "ema": deferred("w"), "optimizer": optimizer}, saved)
    report = load({"net": net, "optimizer": optimizer}, saved)
    assert report.loaded == ["net.w", "optimizer.moment.w"]
    assert (net["w"].tolist(), optimizer["moment.w"].tolist()) == ([1, 1], [2, 2])


def looped():
    state = {"list": []}
    state["list"].append(state["list"])
    return state


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        (MappingProxyType({"step": 0}), {}, "read-only"),
        ({"moment": np.broadcast_to(0.0, 2)}, {}, "read-only array"),
        ({"step": 0}, {"mode": "add"}, "mode='add'"),
        ({"a.b": 0, "a": {"b": 0}}, {}, "both named 'a.b'"),
        (looped(), {}, "hold itself"),
    ],
)
def test_a_state_that_cannot_be_written(state, options, message):
    with pytest.raises(ValueError, match=message):
        load(state, {"step": 1, "moment": np.ones(2)}, **options)


def test_the_checkpoint_is_left_as_it_was():
    saved = {"groups": [{"rates": [1.0]}], "moment": np.ones(2)}
    before, state = copy.deepcopy(saved), blank(saved)
    load(state, saved)
    state["groups"][0]["rates"].append(2.0)
    state["moment"] += 1
    np.testing.assert_equal(saved, before)

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyperinit.checkpoint.loading import prefixes
from hyperinit.checkpoint.loading.prefixes import bridge

BODY = ["embed.weight", "h.0.fc.weight", "h.0.fc.bias", "h.1.fc.weight", "h.1.fc.bias"]


def under(prefix, names=BODY):
    return [prefix + name for name in names]


def paired(names, keys):
    found = bridge({name: name for name in names}, keys)
    assert found.rivals == []
    return found.pairs


@pytest.mark.parametrize(
    ("stored", "model"),
    [
        ("", ""),
        ("transformer.", ""),
        ("", "transformer."),
        ("module.", "transformer."),
        ("state_dict.model.", "bert."),
        ("_orig_mod.module.net.", ""),
        ("", "base_model.model."),
        ("model.", "model.model."),
        ("module.module.", "module."),
        ("_orig_mod.", "module."),
    ],
)
def test_a_prefix_is_bridged(stored, model):
    assert paired(under(model), under(stored)) == {model + n: stored + n for n in BODY}


@pytest.mark.parametrize("wrapper", ["_orig_mod", "_checkpoint_wrapped_module", "module"])
def test_wrappers_may_be_anywhere(wrapper):
    keys = [name.replace(".fc.", f".{wrapper}.fc.") for name in BODY]
    assert paired(BODY, keys) == dict(zip(BODY, keys, strict=True))


def test_a_key_does_not_lose_its_place_to_one_with_a_wrapper():
    assert paired(["a.weight"], ["a.base_layer.weight", "a.weight"]) == {"a.weight": "a.weight"}


def test_a_head_needs_no_prefix_where_the_body_does():
    pairs = paired([*under("bert."), "head.weight"], [*BODY, "head.weight"])
    assert pairs == {**{f"bert.{name}": name for name in BODY}, "head.weight": "head.weight"}


def test_the_model_is_preferred_to_its_average():
    assert paired(BODY, under("ema.") + under("model.")) == {n: f"model.{n}" for n in BODY}
    assert paired(BODY, under("moment1.") + BODY) == {name: name for name in BODY}


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        (BODY, under("student.") + under("teacher.")),
        (BODY, under("student.") + under("teacher.")[:-1]),
        (BODY, under("model.") + under("state_dict.")),
        (under("actor.") + under("critic."), BODY),
        (["weight", "bias"], ["fc1.weight", "fc1.bias", "fc2.weight"]),
        (["fc.weight", "fc.bias"], BODY),
        ([*under("backbone."), "embed.weight"], BODY),
    ],
)
def test_two_believable_pairings_are_rivals(names, keys):
    assert bridge({name: name for name in names}, keys).rivals


def test_one_module_under_two_names_is_not_its_own_rival():
    names = {prefix + name: name for prefix in ("a.", "b.") for name in BODY}
    found = bridge(names, BODY)
    assert (found.rivals, sorted(found.pairs.values())) == ([], sorted(BODY))


@pytest.mark.parametrize(
    ("names", "keys", "expected"),
    [
        (under("encoder."), under("decoder."), []),
        ([*BODY, "fc.weight"], [*BODY, "aux.fc.weight"], BODY),
        ([*"123", "norm.weight"], under("x.", [*"456", "norm.weight"]), []),
        (["h.0.attn.c_attn.bias", "w"], ["h.0.attn.bias", "w"], ["w"]),
    ],
)
def test_a_likeness_is_not_enough(names, keys, expected):
    assert paired(names, keys) == {name: name for name in expected}


segments = st.sampled_from(["module", "model", "_orig_mod", "a", "0"])
paths = st.lists(segments, max_size=3).map(lambda each: ".".join([*each, "weight"]))


@given(st.sets(paths, min_size=1), st.lists(st.sampled_from(["module.", "_orig_mod."]), max_size=3))
def test_a_wrapped_copy_is_paired_rightly_whatever_the_children_are_called(names, wrappers):
    prefix = "".join(wrappers)
    keys = under(prefix, sorted(names))
    assert paired(sorted(names), keys) == {name: prefix + name for name in names}


@given(st.sets(paths), st.sets(paths))
def test_no_key_is_used_twice_and_order_does_not_matter(names, keys):
    forward = bridge({name: name for name in sorted(names)}, sorted(keys))
    backward = bridge({name: name for name in sorted(names)[::-1]}, sorted(keys)[::-1])
    assert bool(forward.rivals) == bool(backward.rivals)
    if not forward.rivals:
        assert forward.pairs == backward.pairs
        assert len(set(forward.pairs.values())) == len(forward.pairs)


def test_the_work_is_linear():
    def candidates(count):
        names = [f"experts.{n}.w{n % 3}.weight" for n in range(count)]
        found = prefixes._pairings(set(names), ["weight", *under("model.", names)])
        return sum(map(len, found.values()))

    assert candidates(3000) == 10 * candidates(300)

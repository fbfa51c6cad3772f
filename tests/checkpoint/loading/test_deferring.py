"""`load(defer=True)`: a checkpoint as the model's recipes."""

import os
import threading

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from hyperinit import HyperinitError, HyperinitWarning, Mesh, Shard, ShardPlan, load, materialize
from hyperinit.checkpoint.io.ranges import FileRange
from hyperinit.plugins import Backend, Constant, Draw, Normal, Pointwise, Replay
from tests.checkpoint.loading.toys import assert_holds, drawn, is_untouched, model_for, numbers
from tests.toy import Model, Tensor, ToyBackend

pytestmark = pytest.mark.usefixtures("_toy")

WEIGHTS = {"body.weight": numbers(8, 4), "head.weight": numbers(4, 4, start=50)}


def rows(rank, **options):
    return ShardPlan(Mesh(tp=4), {"*": Shard(0)}, rank, **options)


@pytest.fixture
def file(tmp_path):
    save_file(WEIGHTS, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.fixture
def reads(monkeypatch):
    """The elements of each read from a file."""
    sizes, fill = [], FileRange.fill

    def counted(self, box, out, context):
        sizes.append(out.size)
        fill(self, box, out, context)

    monkeypatch.setattr(FileRange, "fill", counted)
    return sizes


def test_nothing_is_read_until_a_rank_reads_its_part_without_a_seed(file, reads):
    report = load(model := model_for(WEIGHTS), file, defer=True)
    assert (report.loaded, report.bytes_read, reads) == (list(WEIGHTS), 0, [])
    assert is_untouched(model)
    materialize(model, plan=rows(1))
    assert_holds(model, {name: np.split(each, 4)[1] for name, each in WEIGHTS.items()})
    assert sum(reads) == 8 + 4


def test_a_seed_is_needed_for_what_is_still_random(file):
    wider = {**WEIGHTS, "new": numbers(4)}
    load(model := model_for(wider), file, defer=True, missing="init")
    with pytest.raises(HyperinitError, match="same seed"):
        materialize(model, plan=rows(0))
    materialize(model, seed=3)
    assert_holds(model, {**WEIGHTS, "new": materialize(model_for(wider), seed=3)["new"]})


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(
    st.sampled_from([(4, 4), (8, 4), (12, 3), (12, 5)]),
    st.sampled_from(["float16", "bfloat16", "float32", "float64"]),
    st.sampled_from([None, "bfloat16", "float32"]),
    st.integers(0, 3),
    st.booleans(),
)
def test_the_bits_are_those_of_a_plain_load(shape, built, dtype, rank, local):
    stored = {"w": numbers(8, 4) / 7}
    shape = (shape[0] // 4, shape[1]) if local else shape
    plain, deferred = (Model({"w": drawn(*shape, dtype=built)}) for _ in range(2))
    options = {"plan": rows(rank, local=local), "mismatched": "overlap", "dtype": dtype}
    load(plain, stored, seed=1, **options)
    load(deferred, stored, defer=True, **options)
    materialize(deferred, seed=1, plan=options["plan"])
    assert_holds(deferred, {"w": plain["w"]})


@pytest.mark.parametrize("harm", [os.remove, lambda file: os.truncate(file, 99)])
def test_a_file_that_has_changed_since_is_an_error(file, harm):
    model = model_for({"first": numbers(2), **WEIGHTS})
    load(model, file, defer=True, missing="init")
    harm(file)
    with pytest.raises(HyperinitError, match=r"model\.safetensors (was changed|does not exist)"):
        materialize(model, seed=0)
    assert is_untouched(model)


@pytest.mark.parametrize("policy", ["skip", "init"])
@pytest.mark.parametrize("in_memory", [False, True])
def test_a_later_load_reads_what_it_lacks_from_the_first(file, policy, in_memory):
    load(model := model_for(WEIGHTS), WEIGHTS if in_memory else file, defer=True)
    head = {"head.weight": -WEIGHTS["head.weight"]}
    with pytest.raises(HyperinitError, match=r"lacks 'body\.weight'"):
        load(model, head)
    assert load(model, head, missing=policy).missing == ["body.weight"]
    assert_holds(model, {**WEIGHTS, **head})


@pytest.mark.parametrize("defer", [False, True])
def test_a_difference_is_added_to_the_file(file, defer):
    load(model := model_for(WEIGHTS), file, defer=True)
    load(model, WEIGHTS, mode="add", defer=defer)
    assert is_untouched(model) == defer
    assert_holds(materialize(model), {name: 2 * each for name, each in WEIGHTS.items()})


@pytest.mark.parametrize("differing_row", [None, 0, 17])
def test_copies_of_a_tie_are_compared_when_they_are_read(tmp_path, reads, differing_row):
    first, second = numbers(64, 2), numbers(64, 2)
    if differing_row is not None:
        second[differing_row] = -1
    save_file({"a": first, "b": second}, tmp_path / "tied.safetensors")
    model = Model(dict.fromkeys("ab", drawn(64, 2)))
    load(model, tmp_path / "tied.safetensors", defer=True)
    assert not reads
    if differing_row is None:
        assert_holds(materialize(model, plan=rows(1)), {"a": first[16:32]})
    else:
        with pytest.raises(HyperinitError, match="ties 'a' and 'b'"):
            materialize(model, plan=rows(1))
        assert is_untouched(model)


def test_a_real_buffer_gets_its_values_at_once():
    model = Model({"w": drawn(2), "mean": Tensor(numbers(2), kind="buffer")})
    load(model, {"w": numbers(2), "mean": numbers(2, start=5)}, defer=True)
    assert (model["w"], model["mean"].tolist()) == (None, [5, 6])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mmap": True}, "mmap=True maps the files now"),
        ({"seed": 0}, "seed= to materialize"),
        ({"device": "cpu"}, "device= to materialize"),
        ({"model": Model(WEIGHTS)}, "needs a deferred model"),
    ],
)
def test_what_cannot_wait_is_refused(options, words):
    with pytest.raises(HyperinitError, match=words):
        load(**{"model": model_for(WEIGHTS), "checkpoint": WEIGHTS, "defer": True, **options})


def test_a_backend_refuses_by_default(monkeypatch):
    monkeypatch.setattr(ToyBackend, "_set_recipe", Backend._set_recipe)
    with pytest.raises(HyperinitError, match="without defer=True"):
        load(model_for(WEIGHTS), WEIGHTS, defer=True)


def with_derived(derive):
    base = Draw((4, 4), "float32", Normal(0.0, 1.0))
    return Model({"base": base, "derived": derive(base)})


DERIVATIONS = [
    lambda base: base,
    lambda base: base.window((range(2), range(4))),
    lambda base: Pointwise("mul", base, 2.0),
    lambda base: Replay((4,), "float32", "norm", lambda w: np.linalg.norm(w, axis=1), [base]),
]
BASE, STALE = {"base": numbers(4, 4)}, r"(?s)'derived' was computed .* from 'base'.*defer=True"


@pytest.mark.parametrize("derive", DERIVATIONS)
def test_a_missing_tensor_that_came_from_a_loaded_one_warns(derive):
    with pytest.warns(HyperinitWarning, match=STALE):
        load(with_derived(derive), BASE, missing="init", seed=0)


def test_a_skipped_one_warns_only_if_it_is_initialised_after_all():
    load(model := with_derived(DERIVATIONS[0]), BASE, missing="skip")
    with pytest.warns(HyperinitWarning, match=STALE):
        materialize(model, seed=0)
    load(model := with_derived(DERIVATIONS[0]), BASE, missing="skip")
    load(model, {"derived": numbers(4, 4)}, missing="skip", defer=True)
    assert_holds(materialize(model), {"derived": numbers(4, 4)})


def test_other_parts_of_one_draw_do_not_warn():
    draw = Draw((4,), "float32", Normal(0.0, 1.0))
    halves = {"a": draw.window((range(2),)), "b": draw.window((range(2, 4),))}
    model = Model({**halves, "c": Constant((2,), "float32", 1)})
    assert load(model, {"a": numbers(2)}, missing="init", seed=0).initialized == ["b", "c"]


def test_threads_that_fill_one_model_take_turns(file, monkeypatch):
    model, other = model_for(WEIGHTS), model_for(WEIGHTS)
    describe, inside, go_on, seen = ToyBackend.describe, threading.Event(), threading.Event(), []

    def slow(self, described):
        seen.append(described)
        if len(seen) == 1:
            inside.set()
            go_on.wait()
        return describe(self, described)

    monkeypatch.setattr(ToyBackend, "describe", slow)
    first = threading.Thread(target=load, args=(model, file))
    second = threading.Thread(target=materialize, args=(model,))
    first.start()
    inside.wait()
    second.start()
    load(other, file)
    second.join(0.1)
    waiting = list(seen)
    go_on.set()
    first.join()
    second.join()
    assert waiting == [model, other]
    assert_holds(model, WEIGHTS)

"""Recording's rules, on random models of a toy framework."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyperinit.core.recipes.external import External
from hyperinit.plugins import Constant, Draw, Normal, Pointwise, Unknown
from hyperinit.recording import ownership
from hyperinit.recording.members import walk
from tests.recording.toy_host import HOST, Layer, Tensor, block, weights

LAYERS = "abcd"
slots = st.tuples(st.sampled_from(LAYERS), st.sampled_from("xy"))
steps = st.lists(
    st.tuples(st.sampled_from(["tie", "copy", "draw", "sum"]), slots, slots), max_size=6
)


def drawn():
    return Draw((2,), "float32", Normal(0, 1))


def build(changes):
    with block():
        model = Layer()
        for name in LAYERS:
            model.children[name] = layer = Layer()
            layer.tensors.update({leaf: Tensor(drawn(), parameter=True) for leaf in "xy"})
        apply(model, changes)
    return model


def apply(model, changes):
    for kind, (layer, leaf), (other, its_leaf) in changes:
        source = model.children[other].tensors[its_leaf]
        recipes = {
            "copy": source.record.recipe,
            "draw": drawn(),
            "sum": Pointwise("add", source.record.recipe, drawn()),
        }
        new = source if kind == "tie" else Tensor(recipes[kind], parameter=True)
        model.children[layer].tensors[leaf] = new


def ties(changes):
    return [("tie", *slots) for _, *slots in changes]


@given(steps, steps, st.sets(st.sampled_from(LAYERS)))
def test_a_stage_has_the_whole_models_weights(inside, after, deleted):
    whole, stage = build(inside), build(inside)
    for model in (whole, stage):
        apply(model, ties(after))
    for name in deleted:
        del stage.children[name]
    expected = weights(whole)
    assert all(values == expected[name] for name, values in weights(stage).items())


@given(steps, steps)
def test_a_tie_means_the_same_inside_and_after_the_block(inside, after):
    # Each makes a new name: to replace a holder after the block is to delete it, as a stage does.
    added = [("tie", (layer, f"z{n}"), source) for n, (_, (layer, _), source) in enumerate(after)]
    late = build(inside)
    apply(late, added)
    assert weights(late) == weights(build(inside + added))


@given(steps, st.lists(slots, max_size=3))
def test_copies_that_join_a_model_later_change_none_of_its_weights(inside, copied):
    model = build(inside)
    before = weights(model)
    for number, (layer, leaf) in enumerate(copied):
        with block():
            recipe = model.children[layer].tensors[leaf].record.recipe
            model.tensors[f"copy{number}"] = Tensor(recipe, parameter=True)
    copies = {f"copy{n}": before[f"{layer}.{leaf}"] for n, (layer, leaf) in enumerate(copied)}
    assert weights(model) == before | copies


containers = st.recursive(
    st.sampled_from(["tensor", "layer", 3]),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.integers(), inner),
)


@given(containers)
def test_the_walk_finds_each_held_tensor_once(shape):
    made = []

    def filled_in(part):
        if isinstance(part, dict):
            return {key: filled_in(value) for key, value in part.items()}
        if isinstance(part, list | tuple):
            return type(part)(map(filled_in, part))
        if part == 3:
            return part
        made.append(Tensor(drawn()))
        if part == "tensor":
            return made[-1]
        layer = Layer()
        layer.tensors["w"], layer.held = made[-1], [model]
        return layer

    model = Layer()
    model.held = [filled_in(shape), made]
    model.held.append(model.held)
    members = walk(HOST, model)[1]
    assert [member.tensor for member in members] == made
    assert len({member.name for member in members}) == len(made)


class File(External):
    def fill(self, box, out, context):
        pytest.fail("A checkpoint was read when the block ended.")


@pytest.mark.parametrize(
    ("recipe", "flags", "waits"),
    [
        (Constant((2,), "float32", 1), {}, False),
        (Constant((2,), "float32", 1), {"parameter": True}, True),
        (Constant((2,), "float32", 1), {"kept": True}, True),
        (Constant((2,), "float32", 1), {"derived": True}, True),
        (drawn(), {}, True),
        (
            drawn().overwrite((range(1),), Constant((1,), "float32", 1)).window((range(1),)),
            {},
            False,
        ),
        (File((2,), np.dtype("float32")), {}, True),
        (Unknown((2,), "float32", "has none"), {}, True),
    ],
)
def test_what_stays_deferred(recipe, flags, waits):
    with block():
        tensor = Tensor(recipe, **flags)
    assert HOST.is_deferred(tensor) == waits


def test_a_block_takes_over_its_own_tensors_and_those_that_await_a_fill():
    older = Tensor(np.ones(2))
    with block():
        layer, awaiting, loose = Layer(), Tensor(np.ones(2)), Tensor(np.ones(2))
        layer.add_buffer("awaiting", awaiting)
    with block() as recording:
        tensors = [Tensor(np.ones(2)), awaiting, loose, older]
        assert [recording.may_defer(HOST.storage_of(t)) for t in tensors] == [1, 1, 0, 0]
        ownership.release(HOST, layer)
        assert not recording.may_defer(HOST.storage_of(awaiting))


def test_an_included_buffer_from_before_the_block_gets_one_stand_in():
    older = Tensor(np.ones(2))
    with block(include_buffers=True):
        layer, own = Layer(), Tensor(np.zeros(2))
        for name, tensor in {"a": older, "b": older, "c": own}.items():
            layer.add_buffer(name, tensor)
    assert older.array.tolist() == [1, 1]
    assert (layer.tensors["a"], layer.tensors["c"]) == (layer.tensors["b"], own)
    assert weights(layer) == {"a": [1, 1], "b": [1, 1], "c": [0, 0]}

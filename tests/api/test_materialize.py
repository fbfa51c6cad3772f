"""``materialize`` on the toy backend: everything that no framework has a part in."""

import io
import itertools
import sys
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings

import hyperinit
from hyperinit import HyperinitError, HyperinitWarning, Mesh, Partial, Shard, ShardPlan, materialize
from hyperinit.core.filling import loop
from hyperinit.core.random import kernel
from hyperinit.core.random.stream import derive_key
from hyperinit.plugins import (
    Constant,
    Draw,
    Normal,
    Pointwise,
    Sampler,
    Unknown,
    Unwritten,
    compute_now,
)
from tests import toy
from tests.strategies import specs
from tests.toy import Model, Tensor


@pytest.fixture(autouse=True)
def _toy(monkeypatch):
    toy.register(monkeypatch)


def normal(*shape):
    return Draw(shape, "float32", Normal(0, 1))


def stream(name, shape, number=0, seed=0):
    """What the specification says that a standard normal draw holds."""
    out = np.empty(int(np.prod(shape)), np.float32)
    kernel.draw(Normal(0, 1), derive_key(seed, name, number), out, 0, (1,))
    return out.reshape(shape)


def rows_of(rank, parts=2, **options):
    return ShardPlan(Mesh(tp=parts), {"*": Shard(0)}, rank, **options)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(specs())
def test_the_shards_of_any_layout_join_into_the_whole(spec):
    def build(**options):
        sampler = Sampler("numpy", lambda shape, seed: np.random.default_rng(seed).random(shape))
        corner = tuple(range(size // 2) for size in spec.shape)
        recipe = Pointwise("add", normal(*spec.shape), Draw(spec.shape, "float32", sampler))
        recipe = recipe.overwrite(corner, normal(*map(len, corner)))
        return materialize(Model({"w": Tensor(recipe, **options)}), seed=3)["w"]

    whole = build()
    for rank in range(spec.mesh.size):
        shard, boxes = build(spec=spec, rank=rank), spec.boxes(rank)
        assert shard.shape == spec.local_shape(rank)
        if boxes:
            held = [
                sorted({i for box in boxes for i in range(n)[box[d]]})
                for d, n in enumerate(spec.shape)
            ]
            np.testing.assert_array_equal(shard, whole[np.ix_(*held)])


@pytest.mark.parametrize("threads", [1, 3])
def test_threads_and_slabs_do_not_change_the_bits(monkeypatch, threads):
    monkeypatch.setattr(toy.ToyBackend, "_threads", lambda self: threads)
    for name, size in {"_SLAB_BYTES": 1000, "INLINE_BYTES": 0, "_AHEAD_BYTES": 50_000}.items():
        monkeypatch.setattr(loop, name, size)
    model = materialize(Model({name: normal(70, 301) for name in "abc"}), seed=0)
    for name in "abc":
        np.testing.assert_array_equal(model[name], stream(name, (70, 301)))


def test_draws_are_numbered_in_the_order_made():
    first, second = normal(2, 4), normal(4, 4)
    model = materialize(Model({"w": second.overwrite((range(2), range(4)), first)}), seed=0)
    np.testing.assert_array_equal(model["w"][:2], stream("w", (2, 4), 0))
    np.testing.assert_array_equal(model["w"][2:], stream("w", (4, 4), 1)[2:])


@pytest.mark.parametrize("rename", [None, {"": "model"}])
@pytest.mark.parametrize("deleted", [[], ["embed.w", "layers.0.w"]])
def test_a_shared_draw_belongs_to_its_first_holder_even_if_deleted(deleted, rename):
    tied, copied = Tensor(normal(3)), normal(3)
    model = Model({"embed.w": tied, "layers.0.w": copied, "layers.1.w": copied, "head.w": tied})
    for name in deleted:
        del model.tensors[name]
    materialize(model, seed=0, rename=rename)
    prefix = "model." if rename else ""
    np.testing.assert_array_equal(model["head.w"], stream(prefix + "embed.w", 3))
    np.testing.assert_array_equal(model["layers.1.w"], stream(prefix + "layers.0.w", 3))


def second_stage():
    model = Model({f"layers.{n}.w": normal(3) for n in (0, 1, 10)})
    model.tensors = {
        "layers.0.w": model.tensors["layers.1.w"],
        "layers.10.w": model.tensors["layers.10.w"],
    }
    return model


@pytest.mark.parametrize(
    "rename",
    [
        {"layers.0": "layers.1", "layers.1": "layers.2"},
        {"layers.0.": "layers.1."},
        lambda name: name.replace(".0.", ".1."),
    ],
)
def test_rename_gives_the_name_in_the_whole_model(rename):
    model = materialize(second_stage(), seed=0, rename=rename)
    np.testing.assert_array_equal(model["layers.0.w"], stream("layers.1.w", 3))
    np.testing.assert_array_equal(model["layers.10.w"], stream("layers.10.w", 3))


def test_a_rename_that_matches_nothing_draws_a_warning():
    with pytest.warns(HyperinitWarning, match=r"'layers\.1' matches no tensor"):
        materialize(second_stage(), seed=0, rename={"layers.1": "layers.0"})


def test_renumbered_layers_draw_a_warning():
    with pytest.warns(HyperinitWarning, match=r"'layers\.0\.w' was built as 'layers\.1\.w'"):
        materialize(second_stage(), seed=0)


@pytest.mark.parametrize("segments", [None, (4, 8)])
def test_local_shapes_take_global_fans_and_the_global_draw(segments):
    def build(rows, plan=None):
        draw = Draw((rows, 5), "float32", lambda shape: Normal(0, 1 / shape[0]))
        transposed = Pointwise("mul", normal(5, rows), 2.0).transpose((1, 0))
        return materialize(Model({"a": draw, "b": transposed}), seed=0, plan=plan)

    whole = build(12)
    for rank, name in itertools.product(range(2), "ab"):
        plan = ShardPlan(Mesh(tp=2), {"*": Shard(0, segments)}, rank, local=True)
        model = build(6, plan)
        boxes = hyperinit.spec_of(model.tensors[name]).boxes(rank)
        np.testing.assert_array_equal(model[name], np.concatenate([whole[name][b] for b in boxes]))


def test_a_local_chunk_of_a_larger_draw_is_refused():
    model = Model({"q": normal(6, 2).window((range(2), range(2)))})
    with pytest.raises(HyperinitError, match=r"'q'.*global shape"):
        materialize(model, seed=0, plan=rows_of(0, local=True))


def test_a_local_draw_that_the_model_has_read_is_refused():
    draw = normal(2, 2)
    with pytest.warns(HyperinitWarning, match="read a random value"):
        compute_now(draw, lambda: 1)
    with pytest.raises(HyperinitError, match=r"'w'.*read its random values"):
        materialize(Model({"w": draw}), seed=0, plan=rows_of(0, local=True))


def test_real_tensors_keep_their_values_and_follow_a_plan_once():
    model = Model({"w": normal(4), "mean": Tensor(np.arange(4.0), kind="buffer")})
    for _ in range(2):
        materialize(model, seed=0, plan=rows_of(1), dtype="float16")
        np.testing.assert_array_equal(model["mean"], np.array([2.0, 3.0]), strict=True)
        np.testing.assert_array_equal(model["w"], stream("w", 4)[2:].astype("float16"), strict=True)
    with pytest.raises(ValueError, match="already holds rank 1's part"):
        materialize(model, seed=0, plan=rows_of(0))


@pytest.mark.parametrize("seed", [7, None])
def test_an_interrupted_call_resumes_to_the_same_bits(monkeypatch, seed):
    monkeypatch.setattr(toy.ToyBackend, "seed", mock.Mock(side_effect=[7, 8]))
    shared = normal(3)
    model = Model({"a": shared, "b": normal(3), "c": shared})
    install = toy.ToyBackend.install

    def interrupt(self, info, values, device):
        if info.name == "b":
            raise KeyboardInterrupt
        install(self, info, values, device)

    with mock.patch.object(toy.ToyBackend, "install", interrupt), pytest.raises(KeyboardInterrupt):
        materialize(model, seed=seed)
    assert [model[name] is None for name in "abc"] == [False, True, True]
    materialize(model, seed=seed)
    for name, owner in zip("abc", "aba", strict=True):
        np.testing.assert_array_equal(model[name], stream(owner, 3, seed=7))


def test_a_plan_for_a_model_that_is_all_real_draws_a_warning():
    model = Model({"w": np.ones(4)})
    with pytest.warns(HyperinitWarning, match="plan was not applied to 'w'"):
        assert materialize(model, seed=0, plan=rows_of(0))["w"].shape == (4,)


def test_unwritten_memory_becomes_zeros_with_a_warning():
    recipe = Unwritten((3,), "int32").overwrite((range(1),), Constant((1,), "int32", 5))
    with pytest.warns(HyperinitWarning, match="never wrote all of 'w'"):
        assert materialize(Model({"w": recipe}))["w"].tolist() == [5, 0, 0]


def test_an_idle_pattern_draws_a_warning_and_the_rank_is_the_processes(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    plan = ShardPlan(Mesh(tp=2), {"w": Shard(0), "*.typo": Shard(0)})
    with pytest.warns(HyperinitWarning, match=r"'\*\.typo' matches no tensor"):
        model = materialize(Model({"w": normal(4), "other": normal(4)}), seed=0, plan=plan)
    np.testing.assert_array_equal(model["w"], stream("w", 4)[2:])
    assert model["other"].shape == (4,)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"device": "gpu:7"}, ValueError, "no real device 'gpu:7'.*toy has cpu"),
        ({"device": "meta"}, ValueError, "no real device 'meta'"),
        ({"dtype": "int8"}, ValueError, "floating-point"),
        ({"seed": 1.5}, TypeError, "seed must be an integer"),
        ({"seed": None, "plan": rows_of(0)}, ValueError, "agree on a seed"),
        ({"plan": rows_of(None)}, ValueError, "no rank"),
        ({"plan": {"*": Shard(0)}}, TypeError, "ShardPlan"),
        ({"plan": ShardPlan(Mesh(tp=2), {"*": Shard(1)}, 0)}, ValueError, "'b'.*out of range"),
        ({"plan": ShardPlan(Mesh(tp=2), {"b": Partial()}, 0)}, ValueError, "'b' is Partial"),
        ({"rename": {"b": "a"}}, ValueError, "Several tensors are named 'a'"),
        ({"rename": lambda name: None}, TypeError, "must give a string"),
    ],
)
def test_bad_input_is_refused_before_anything_is_filled(monkeypatch, options, kind, message):
    monkeypatch.delenv("RANK", raising=False)
    model = Model({"a": normal(2, 2), "b": normal(2)})
    with pytest.raises(kind, match=message) as raised:
        materialize(model, **{"seed": 0, **options})
    assert isinstance(raised.value, HyperinitError)
    assert model["a"] is None


def test_a_tensor_without_a_recipe_is_named():
    model = Model({"a": normal(2), "b": Pointwise("mul", Unknown((2,), "float32", "is odd."), 2)})
    with pytest.raises(HyperinitError, match="'b' is odd"):
        materialize(model, seed=0)
    assert model["a"] is None


def test_something_that_is_no_model():
    with pytest.raises(TypeError, match=r"Expected a model.*not dict"):
        materialize({})


@pytest.mark.parametrize(
    ("progress", "terminal", "rank", "shown"),
    [
        (True, False, 0, True),
        (None, True, 0, True),
        (None, False, 0, False),
        (None, True, 1, False),
        (False, True, 0, False),
    ],
)
def test_when_the_bar_shows(monkeypatch, progress, terminal, rank, shown):
    stderr = io.StringIO()
    monkeypatch.setattr(stderr, "isatty", lambda: terminal)
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setattr("hyperinit.core.filling.progress._PATIENCE", 0)
    monkeypatch.setenv("RANK", str(rank))
    materialize(Model({"w": normal(4)}), seed=0, progress=progress)
    assert ("Initialising" in stderr.getvalue()) == shown

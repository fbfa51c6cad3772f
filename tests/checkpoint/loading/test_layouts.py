"""Plans that meet an engine's split, fused dimensions, and many exact names."""

from fnmatch import fnmatchcase

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyperinit import (
    HyperinitError,
    HyperinitWarning,
    Mesh,
    Replicate,
    Shard,
    ShardPlan,
    TensorSpec,
    load,
    spec_of,
)
from hyperinit.core.layout import patterns
from hyperinit.core.layout.specs import DealtShard, held_spans
from tests.checkpoint.loading.toys import assert_holds, drawn, is_untouched, model_for, numbers
from tests.toy import Model

pytestmark = pytest.mark.usefixtures("_toy")


def split_by_an_engine():
    spec = TensorSpec((8,), "float32", Mesh(dp=2, mp=2), [Replicate(), Shard(0)])
    return Model({"w": drawn(4, spec=spec, rank=3, local=True)})


def test_a_rule_adds_segments_to_an_engines_split():
    model, plan = split_by_an_engine(), ShardPlan(Mesh(tp=2), {"w": Shard(0, (4, 4))}, 1)
    load(model, {"w": numbers(8)}, plan=plan)
    assert model["w"].tolist() == [2, 3, 6, 7]
    assert spec_of(model.tensors["w"]).placements == (Replicate(), Shard(0, (4, 4)))
    load(model, {"w": numbers(8, start=10)})
    assert model["w"].tolist() == [12, 13, 16, 17]


@pytest.mark.parametrize(("segments", "rank"), [((4, 4), 0), ((3, 5), 1)])
def test_but_not_for_another_rank_or_another_size(segments, rank):
    plan = ShardPlan(Mesh(tp=2), {"w": Shard(0, segments)}, rank)
    with pytest.raises(HyperinitError, match="asks for another part"):
        load(split_by_an_engine(), {"w": numbers(8)}, plan=plan)


def test_overlap_does_not_move_a_row_into_another_segment():
    model, plan = Model({"w": drawn(8, 2)}), ShardPlan(Mesh(tp=2), {"w": Shard(0, (4, 4))}, 1)
    with pytest.raises(HyperinitError, match=r"pieces of \(4, 4\).*where its 6 are divided"):
        load(model, {"w": numbers(6, 2)}, plan=plan, mismatched="overlap", seed=0)
    assert is_untouched(model)


@pytest.mark.parametrize(
    ("size", "run", "second"),
    [(14, 4, [4, 5, 6, 7, 12, 13]), (10, 3, [3, 4, 5, 9]), (6, 2, [2, 3])],
)
def test_runs_are_dealt_in_turn(size, run, second):
    spec = TensorSpec((size,), "bool", Mesh(tp=2), DealtShard(-1, run))
    held = [[i for span in held_spans(spec, rank)[0] for i in span] for rank in (0, 1)]
    assert held == [[i for i in range(size) if i not in second], second]


def test_a_renumbered_stage_is_told_what_was_read_and_its_rename():
    weights = {f"layers.{n}.w": numbers(2, start=n) for n in range(4)}

    def stage():
        model = model_for(weights)
        model.tensors = {f"layers.{n}.w": model.tensors[f"layers.{n + 2}.w"] for n in range(2)}
        return model

    rename = {"layers.0": "layers.2", "layers.1": "layers.3"}
    with pytest.warns(HyperinitWarning, match="load reads the checkpoint's 'layers.0.w'") as caught:
        load(stage(), weights, unexpected="ignore")
    assert f"rename={rename}" in str(caught[0].message)
    load(model := stage(), weights, rename=rename, unexpected="ignore")
    assert_holds(model, {"layers.0.w": weights["layers.2.w"]})


words = st.lists(st.text("ab*?[]", max_size=3), unique=True)


@given(words, words)
def test_patterns_match_as_fnmatch_does(globs, names):
    expected = [glob for glob in globs if any(fnmatchcase(name, glob) for name in names)]
    assert patterns.Patterns(globs).matching(names) == expected


def test_exact_names_are_not_compared_one_by_one(monkeypatch):
    names, calls = [f"layer{n}.w" for n in range(200)], []
    monkeypatch.setattr(patterns, "fnmatchcase", lambda *pair: calls.append(pair))
    report = load(
        model_for(dict.fromkeys(names, numbers(2))),
        {names[0]: numbers(2)},
        plan=ShardPlan(Mesh(tp=2), dict.fromkeys(names, Shard(0)), 0),
        missing=dict.fromkeys(names, "skip"),
        dtype=dict.fromkeys(names, "float16"),
    )
    assert (report.missing, calls) == (names[1:], [])


@pytest.mark.backend("torch")
def test_rank_files_of_a_fused_weight_are_joined_by_segment(tmp_path):
    import torch

    for rank, rows in enumerate([[0, 1, 4, 5], [2, 3, 6, 7]]):
        torch.save({"w": torch.tensor(numbers(8, 2)[rows])}, tmp_path / f"consolidated.0{rank}.pth")
    model, plan = Model({"w": drawn(8, 2)}), ShardPlan(Mesh(tp=4), {"w": Shard(0, (4, 4))}, 2)
    with pytest.warns(HyperinitWarning, match="its share of every segment of 'w'"):
        load(model, tmp_path, plan=plan)
    assert_holds(model, {"w": numbers(8, 2)[[2, 6]]})

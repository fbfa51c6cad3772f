"""Leaf names, aliases, ties and other frameworks' conventions, on the toy backend."""

from contextlib import nullcontext

import numpy as np
import pytest
from safetensors.numpy import save_file

from hyperinit import HyperinitError, HyperinitWarning, Mesh, Shard, ShardPlan, StoredTensor, load
from hyperinit.plugins import Constant, Unknown, Values
from hyperinit.plugins.registry import registry
from tests.checkpoint.loading.toys import assert_holds, drawn, is_untouched, model_for, numbers
from tests.toy import Model, Tensor

pytestmark = pytest.mark.usefixtures("_toy")

A, B, SQUARE = numbers(3), numbers(3, start=10), numbers(3, 3)


def behave_like(framework):
    backends = registry().backends
    backends["toy"].registration.conventions.update(backends[framework].registration.conventions)


def test_old_leaf_names_load():
    model = Model({"bert.norm.weight": drawn(3, role="layer_norm.weight"), "bert.n.bias": drawn(3)})
    assert load(model, {"norm.gamma": A, "n.beta": B}).unexpected == []
    assert_holds(model, {"bert.norm.weight": A, "bert.n.bias": B})


def test_a_real_gamma_is_not_taken_for_the_weight():
    with pytest.raises(HyperinitError, match=r"lacks 'block\.weight'"):
        load(model_for({"block.weight": A, "block.gamma": A}), {"block.gamma": B})


def test_pefts_default_adapter_is_saved_without_its_name():
    model = model_for({"q.lora_A.default.weight": A})
    load(model, {"q.lora_A.weight": A})
    assert_holds(model, {"q.lora_A.default.weight": A})


def test_an_ambiguous_prefix_is_refused_with_a_rename_that_works():
    model, stored = model_for({"fc.bias": A}), {"student.fc.bias": A, "teacher.fc.bias": B}
    with pytest.raises(HyperinitError, match=r"'teacher\.'.*rename=\{'': 'student'\}"):
        load(model, stored)
    load(model, stored, rename={"": "teacher"}, unexpected="ignore")
    assert_holds(model, {"fc.bias": B})


@pytest.mark.parametrize("key", ["model", "state_dict"])
def test_training_state_is_not_unexpected_nested_or_flat(key):
    nested = {key: {"w": A}, "optimizer": {"state": {0: {"exp_avg": B}}}, "epoch": 3, "note": "x"}
    for stored in (nested, {f"{key}.w": A, "optimizer.state.0.exp_avg": B}):
        model = model_for({"w": A})
        assert load(model, stored).unexpected == []
        assert_holds(model, {"w": A})


@pytest.mark.parametrize("wrap", [lambda both: both, lambda both: {"app": both}])
def test_rename_chooses_weights_that_lie_beside_the_model(wrap):
    model, stored = model_for({"w": A}), wrap({"model": {"w": A}, "ema": {"w": B}})
    load(model, stored, rename={"": "ema"}, unexpected="ignore")
    assert_holds(model, {"w": B})


def test_the_model_does_not_stand_in_for_the_weights_that_rename_chose():
    stored = {"model.w": A, "ema.shadow.0": B}
    with pytest.raises(HyperinitError, match="No name"):
        load(model_for({"w": A}), stored, rename={"": "ema"}, unexpected="ignore")
    with pytest.warns(HyperinitWarning, match=r"rename puts 'emma\.'"):
        load(model_for({"w": A}), stored, rename={"": "emma"}, unexpected="ignore")


def test_a_nested_head_beside_a_child_called_model_is_loaded():
    weights = {"model.w": A, "head.v": B}
    load(model := model_for(weights), {"model": {"w": A}, "head": {"v": B}}, missing="init", seed=0)
    assert_holds(model, weights)


def test_a_buffer_named_like_training_state_is_the_models_own():
    model = model_for({"w": A, "step": A})
    assert load(model, {"model": {"w": A, "step": A}, "step": B}).unexpected == []
    assert_holds(model, {"step": A})


def test_a_head_beside_a_child_called_model_is_unexpected():
    stored = {"model.w": A, "lm_head.weight": B}
    assert load(model_for({"w": A}), stored, unexpected="ignore").unexpected == ["lm_head.weight"]


def test_aliases_are_a_second_scheme_of_names():
    def build():
        return Model({"a": drawn(3, aliases=["b"]), "b": drawn(3, aliases=["c"])})

    for stored in ({"a": A, "b": B}, {"b": A, "c": B}):
        load(model := build(), stored)
        assert_holds(model, {"a": A, "b": B})


@pytest.mark.parametrize(("saved_by", "a"), [("toy", B), ("torch", A), (None, A)])
def test_swapped_aliases_count_where_the_models_own_framework_saved(saved_by, a):
    model = Model({"a": drawn(3, aliases=["b"]), "b": drawn(3, aliases=["a"])})
    doubt = pytest.warns(HyperinitWarning, match="paths of others")
    with doubt if saved_by == "toy" else nullcontext():
        load(model, {"a": A, "b": B}, saved_by=saved_by)
    assert_holds(model, {"a": a})


def test_a_renamed_tensor_does_not_fall_back_on_its_alias():
    model = Model({"h.0.w": drawn(3, aliases=["0.w"]), "x": drawn(3)})
    with pytest.raises(HyperinitError, match=r"lacks 'h\.0\.w' \(as 'h\.4\.w'\)"):
        load(model, {"0.w": A, "x": A}, rename={"h.0": "h.4"})


def test_a_renumbered_stage_warns_or_is_renamed():
    stored = {"h.0.w": A, "h.1.w": B}
    model = model_for(stored)
    model.tensors = {"h.0.w": model.tensors["h.1.w"]}
    with pytest.raises(HyperinitWarning, match="renumbered"):
        load(model, stored, unexpected="ignore")
    assert load(model, stored, rename={"h.0": "h.1"}, unexpected="ignore").loaded == ["h.0.w"]
    assert_holds(model, {"h.0.w": B})


def test_rename_must_keep_names_distinct():
    with pytest.raises(HyperinitError, match=r"Several tensors are named 'h\.1\.w'"):
        load(model_for({"h.0.w": A, "h.1.w": B}), {"h.1.w": B}, rename={"h.0": "h.1"})


TIED = ["shared.weight", "encoder.embed.weight", "head.weight"]


def tied(*shape):
    return Model(dict.fromkeys(TIED, drawn(*shape)))


@pytest.mark.parametrize("kept", [TIED, TIED[:1], TIED[2:]])
@pytest.mark.parametrize("stored", [TIED[:1], TIED[1:2], TIED[2:], TIED])
def test_any_tied_name_is_enough_also_a_deleted_one(stored, kept):
    model = tied(3)
    model.tensors = {name: model.tensors[name] for name in kept}
    report = load(model, {name: A.copy() for name in stored})
    assert (report.loaded, report.unexpected) == (kept, [])
    assert_holds(model, dict.fromkeys(kept, A))


@pytest.mark.parametrize(
    ("differing", "rank"), [(np.s_[-1, -1], 1), (np.s_[1200:], 0), (np.s_[1200:], 1)]
)
def test_ties_that_differ_are_refused_in_any_ranks_part_and_widely_by_all(
    differing, rank, tmp_path
):
    first = np.zeros((2200, 1000), np.float16)  # Half is more than is compared at once.
    second = first.copy()
    second[differing] = 1
    save_file({TIED[0]: first, TIED[2]: second}, tmp_path / "model.safetensors")
    model = tied(*first.shape)
    with pytest.raises(HyperinitError, match=r"'shared\.weight' and 'head\.weight'.*Untie.*drop"):
        load(model, tmp_path, plan=ShardPlan(Mesh(tp=2), {"*": Shard(0)}, rank))
    assert is_untouched(model)


def test_a_tie_that_is_stored_twice_is_not_read_whole_by_each_rank(tmp_path):
    values = np.arange(1 << 20, dtype=np.float32).reshape(4096, 256)
    save_file({TIED[0]: values, TIED[2]: values.copy()}, tmp_path / "model.safetensors")
    model = tied(*values.shape)
    report = load(model, tmp_path, plan=ShardPlan(Mesh(tp=16), {"*": Shard(0)}, 1))
    assert_holds(model, {TIED[0]: values[256:512]})
    assert report.bytes_read < 3.1 * values.nbytes / 16


def test_tied_copies_may_hold_nan_or_differ_in_precision():
    values = np.array([0.1, np.nan, 3], np.float32)
    load(model := tied(3), {TIED[0]: values.astype("float16"), TIED[1]: values, TIED[2]: +values})
    assert_holds(model, {TIED[2]: values})


def test_a_tie_that_an_engine_broke_still_needs_only_one_name():
    for stored, head in (({TIED[0]: A}, A), ({TIED[0]: A, TIED[2]: B}, B)):
        model = tied(3)
        shared = model.tensors[TIED[2]]
        model.tensors[TIED[2]] = Tensor(shared.recipe, **shared.options)
        load(model, stored)
        assert_holds(model, {TIED[0]: A, TIED[2]: head})


def test_a_new_head_does_not_count_as_the_old_tie():
    model = tied(3)
    model.tensors[TIED[2]] = drawn(3)
    with pytest.raises(HyperinitError, match=r"lacks 'shared\.weight'"):
        load(model, {TIED[2]: B})
    load(model, {TIED[0]: A, TIED[2]: B})
    assert_holds(model, {TIED[0]: A, TIED[2]: B})


def test_a_head_is_not_transposed_for_the_sake_of_a_deleted_embedding():
    def last_stage(*shape):
        model = Model(dict.fromkeys(["embed.weight", "head.weight"], drawn(*shape)))
        del model.tensors["embed.weight"]
        model.tensors["head.weight"].options["role"] = "linear.weight"
        return model

    for saved_by, key in (("paddle", "embed.weight"), ("mindspore", "embed.embedding_table")):
        load(model := last_stage(3, 2), {key: numbers(3, 2)}, saved_by=saved_by)
        assert_holds(model, {"head.weight": numbers(3, 2)})
    with pytest.raises(HyperinitError, match="transposed is not known"):
        load(last_stage(3, 3), {"embed.weight": SQUARE}, saved_by="paddle")


def linear_and_table():
    return Model({"fc.weight": drawn(3, 3, role="linear.weight"), "table.weight": drawn(3, 3)})


@pytest.mark.parametrize("own", ["torch", "paddle"])
@pytest.mark.parametrize("saver", ["torch", "paddle", "mindspore"])
def test_a_square_weight_is_transposed_by_its_layers_type(saver, own):
    behave_like(own)
    stored = StoredTensor(Values(SQUARE), saver)
    load(model := linear_and_table(), {"fc.weight": stored, "table.weight": stored})
    transposed = (saver == "paddle") != (own == "paddle")
    assert_holds(model, {"fc.weight": SQUARE.T if transposed else SQUARE, "table.weight": SQUARE})


def test_saved_by_overrides_the_files_and_is_needed_where_they_are_silent():
    behave_like("paddle")
    model = linear_and_table()
    with pytest.raises(HyperinitError, match=r"'fc\.weight' is a square.*saved_by="):
        load(model, dict.fromkeys(model.tensors, SQUARE))
    load(model, dict.fromkeys(model.tensors, StoredTensor(Values(SQUARE), "torch")), saved_by="toy")
    assert_holds(model, {"fc.weight": SQUARE})


def test_a_transposed_shape_is_never_taken_as_a_hint():
    model = Model({"weight": drawn(2, 3, role="linear.weight")})
    with pytest.raises(HyperinitError, match=r"\(2, 3\).*\(3, 2\).*saved_by="):
        load(model, {"weight": numbers(3, 2)})


def test_an_unknown_saver_is_refused():
    with pytest.raises(HyperinitError, match="saved by 'caffe'"):
        load(model_for({"w": A}), {"w": StoredTensor(Values(A), "caffe")})


@pytest.mark.parametrize("own", [(2, 3, 4), (2, 3, 1, 4)])
@pytest.mark.parametrize("stored", [(2, 3, 4), (2, 3, 1, 4)])
def test_mindspores_conv1d_has_an_extra_axis(stored, own):
    behave_like("mindspore" if len(own) == 4 else "torch")
    model = Model({"weight": drawn(*own, role="conv1d.weight")})
    load(model, {"weight": numbers(*stored)}, saved_by="mindspore")
    assert_holds(model, {"weight": numbers(*own)})


@pytest.mark.parametrize("recipe", [Constant((), "int64", 0), Unknown((), "int64", "has none.")])
def test_a_checkpoint_may_lack_the_batch_counter(recipe):
    model = Model(
        {
            "bn.running_var": drawn(3, role="batch_norm.running_var"),
            "bn.num_batches_tracked": Tensor(recipe, role="batch_norm.num_batches_tracked"),
        }
    )
    assert load(model, {"bn._variance": A}, saved_by="paddle").missing == []
    assert_holds(model, {"bn.running_var": A, "bn.num_batches_tracked": np.int64(0)})


def test_a_framework_may_lack_the_batch_counter():
    behave_like("paddle")
    model = Model({"bn._variance": drawn(3, role="batch_norm.running_var")})
    stored = {"bn.running_var": A, "bn.num_batches_tracked": np.int64(7)}
    assert load(model, stored, saved_by="torch").unexpected == []
    assert_holds(model, {"bn._variance": A})

"""An error says what the mismatch looks like, and advises nothing that would hide it."""

import json
import re
import sys

import pytest
from safetensors.numpy import save_file

from hyperinit import HyperinitError, HyperinitWarning, load, open_checkpoint
from tests.checkpoint.loading.toys import assert_holds, drawn, is_untouched, model_for, numbers
from tests.toy import Model

pytestmark = pytest.mark.usefixtures("_toy")


def network(width=4, inner=8, layers=range(3), body="body"):
    weights = {"embed.weight": numbers(10, width)}
    for n in layers:
        weights[f"{body}.{n}.up.weight"] = numbers(inner, width, start=n)
        weights[f"{body}.{n}.down.weight"] = numbers(width, inner, start=-n)
    return weights


def changed(pattern, replacement):
    return {re.sub(pattern, replacement, key): each for key, each in network().items()}


def refusal(stored, weights=None):
    model = model_for(weights or network())
    with pytest.raises(HyperinitError) as caught:
        load(model, stored)
    assert is_untouched(model)
    return str(caught.value)


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (network(body="encoder.blocks"), "other prefixes: try rename={'body': 'encoder.blocks'}"),
        (changed(r"weight$", "kernel"), "under other names"),
        (changed(r"(up|down)\.weight", r"\1_proj"), "under other names"),
        (changed(r"up\.weight", "up.qweight"), "looks quantised"),
        (network(layers=[0]), "holds 45% of the model's values, so it looks like one rank's file"),
        (network(layers=[0, 1]), "one of several shards"),
        (network(inner=4), "one rank's file, with 1 of 2 parts"),
        (network(inner=32), "model looks like one rank's, with 1 of 4 parts"),
        (network(width=6), "another size"),
        ({key: each.T for key, each in network().items()}, "looks transposed"),
        ({key: each.ravel() for key, each in network().items()}, "laid out in another way"),
    ],
)
def test_a_likely_cause_is_named_in_place_of_a_policy(stored, cause):
    message = refusal(stored)
    assert message.count(cause) == 1
    assert not re.search("'init'|'overlap'|'ignore'", message)


def test_the_suggested_rename_works():
    weights = {**network(), "head.weight": numbers(3, 4)}
    stored = {**network(body="a.blocks"), "b.out.weight": weights["head.weight"]}
    rename = json.loads(re.search("rename=({.*?})", refusal(stored, weights))[1].replace("'", '"'))
    load(model := model_for(weights), stored, rename=rename, unexpected="error")
    assert_holds(model, weights)


def test_a_new_head_or_vocabulary_is_told_its_policy():
    headed = {**network(), "head.weight": numbers(2, 4), "head.bias": numbers(2)}
    assert "missing={'head.*': 'init'}" in refusal(network(), headed)
    assert "mismatched='overlap'" in refusal(
        network(), {**network(), "embed.weight": numbers(20, 4)}
    )


def test_a_library_that_is_not_there_is_named(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "diffusers", raising=False)
    save_file(changed("up", "w1"), tmp_path / "model.safetensors")
    assert "diffusers" not in refusal(tmp_path)
    (tmp_path / "config.json").write_text('{"_diffusers_version": "0.30"}')
    assert re.search("diffusers saved the files.*not installed", refusal(tmp_path))


def test_a_square_weight_beside_signs_of_paddle_needs_saved_by():
    stored = {"a.weight": numbers(4, 4), "b.weight": numbers(4, 2), "b.bias": numbers(2)}
    model = Model({"a.weight": drawn(4, 4, role="linear.weight")})
    with pytest.raises(HyperinitError, match=r"'a\.weight' is a square.*saved_by="):
        load(model, stored, unexpected="ignore")
    load(model, stored, unexpected="ignore", saved_by="paddle")
    assert_holds(model, {"a.weight": stored["a.weight"].T})


def test_gpt2s_square_weight_into_a_linear_layer_warns_until_it_is_transposed(tmp_path):
    save_file({"c_proj.weight": numbers(4, 4)}, tmp_path / "model.safetensors", {"format": "pt"})
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    weight = open_checkpoint(tmp_path)["c_proj.weight"]
    with pytest.warns(HyperinitWarning, match=r"Conv1D layers store \[in, out\], but 'w'"):
        load(Model({"w": drawn(4, 4, role="linear.weight")}), {"w": weight})
    load(Model({"w": drawn(4, 4, role="linear.weight")}), {"w": weight.T})
    load(model := Model({"w": drawn(4, 4)}), {"w": weight})
    assert_holds(model, {"w": numbers(4, 4)})

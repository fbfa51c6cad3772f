"""float8 and MXFP4 checkpoints, into models that are not quantised."""

import copy
import json
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from hyperinit import (
    HyperinitError,
    Mesh,
    Shard,
    ShardPlan,
    concat,
    init_empty_weights,
    load,
    open_checkpoint,
)
from hyperinit.checkpoint.stored.dequantizing import Mxfp4, Scaled
from hyperinit.checkpoint.stored.scales import dequantized
from hyperinit.core.layout.boxes import index_of
from hyperinit.core.recipes.base import Context
from hyperinit.plugins import Values
from tests.checkpoint.loading.toys import assert_holds, drawn, is_untouched, model_for
from tests.strategies import boxes_in, shapes
from tests.toy import Model

pytestmark = pytest.mark.usefixtures("_toy")

FLOAT8 = ml_dtypes.float8_e4m3fn
FP4 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def codes(*shape):
    return np.random.default_rng(shape).uniform(-448, 448, shape).astype(FLOAT8)


def scales(*shape):
    return np.asarray(np.random.default_rng(1).uniform(1e-4, 1e-3, shape), np.float32)


def product(values, factors, block):
    for dim, size in enumerate(block):
        factors = np.repeat(factors, size, dim)
    return values.astype(np.float32) * factors[tuple(map(slice, values.shape))]


def mxfp4(*shape):
    """Blocks, scales and their values."""
    random = np.random.default_rng(0)
    halves, exponents = random.integers(0, 16, shape), random.integers(100, 130, shape)[..., ::32]
    blocks = (halves[..., ::2] + 16 * halves[..., 1::2]).reshape(*shape[:-1], -1, 16)
    values = np.ldexp(FP4[halves], np.repeat(exponents, 32, -1) - 127)
    return blocks.astype(np.uint8), exponents.astype(np.uint8), values


def saved(folder, tensors, settings=None):
    save_file(tensors, folder / "model.safetensors")
    if settings:
        (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return folder


@given(st.data())
def test_any_box_of_scaled_values(data):
    shape = data.draw(shapes())
    block = tuple(data.draw(st.integers(1, size)) for size in shape)
    values = np.asarray(codes(*shape))
    factors = scales(*(-(-size // each) for size, each in zip(shape, block, strict=True)))
    box = data.draw(boxes_in(shape))
    computed = Scaled(Values(values), Values(factors), block, shape).compute(Context(), box)
    expected = np.asarray(product(values, factors, block))[index_of(box)]
    np.testing.assert_array_equal(computed, expected, strict=True)


@given(boxes_in((2, 3, 96)))
def test_any_box_of_mxfp4(box):
    blocks, exponents, values = mxfp4(2, 3, 96)
    computed = Mxfp4(Values(blocks), Values(exponents)).compute(Context(), box)
    assert computed.tobytes() == values[index_of(box)].tobytes()


def groups(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("shape", "name", "counts", "block", "settings"),
    [
        ((6, 8), "weight_scale", (), (6, 8), None),
        ((6, 8), "scale_weight", (1,), (6, 8), None),
        ((6, 8), "weight_scale", (6, 1), (1, 8), None),
        ((6, 8), "weight_scale", (6,), (1, 8), None),
        ((8, 8), "weight_scale", (8,), (1, 8), groups(strategy="channel")),
        ((576, 256), "weight_scale_inv", (5, 2), (128, 128), None),
        ((6, 8), "weight_scale_inv", (2, 2), (4, 4), {"weight_block_size": [4, 4]}),
        ((6, 8), "weight_scale", (2, 2), (3, 4), groups(block_structure=[3, 4])),
        ((6, 8), "scale", (2, 2), (4, 4), {"quant_method": "fp8", "weight_block_size": [4, 4]}),
        ((3, 6, 8), "weight_scale_inv", (3, 2, 2), (1, 4, 4), {"weight_block_size": [4, 4]}),
    ],
)
def test_schemes(tmp_path, shape, name, counts, block, settings):
    values, factors = codes(*shape), scales(*counts)
    tensors = {"fc.weight": values, f"fc.{name}": factors, "fc.input_scale": scales(1)}
    model = Model({"fc.weight": drawn(*shape, dtype="bfloat16")})
    load(model, saved(tmp_path, tensors, settings), unexpected="error")
    factors = factors.reshape(*counts, *(1 for _ in shape[len(counts) :]))
    assert_holds(model, {"fc.weight": product(values, factors, block).astype("bfloat16")})


@pytest.mark.parametrize(
    ("beside", "settings", "words"),
    [
        ({"weight_scale_inv": scales(2, 2)}, None, "which values share a scale"),
        ({"weight_scale_inv": scales(3, 3)}, {"weight_block_size": [4, 4]}, "which values share"),
        ({"weight_scale_inv": scales(2, 2)}, {"weight_block_size": [4.0, 4]}, r"4\.0, 4\] as weig"),
        ({"weight_scale": scales(6)}, None, "rows or columns"),
        ({"scale": scales()}, None, "does not say how"),
        ({"weight_scale": np.uint8([127])}, None, "scale of uint8"),
        ({"weight_scale": scales(), "weight_zero_point": scales()}, None, "weight_zero_point"),
        ({"weight_scale": scales(), "pre_quant_scale": scales(6)}, None, "pre_quant_scale"),
        ({"weight_scale": scales()}, {"quant_method": "higgs"}, "'higgs'"),
    ],
)
def test_a_scheme_in_doubt_is_refused_also_through_a_dictionary(tmp_path, beside, settings, words):
    tensors = {"fc.weight": codes(6, 6), **{f"fc.{name}": each for name, each in beside.items()}}
    stored = open_checkpoint(saved(tmp_path, tensors, settings))
    model, weight = Model({"fc.weight": drawn(6, 6)}), stored["fc.weight"]
    for checkpoint in (tmp_path, {"fc.weight": concat([weight[3:], weight[:3]], 0).T}):
        with pytest.raises(HyperinitError, match=f"'fc.weight' is quantised.*{words}"):
            load(model, checkpoint, unexpected="ignore")
    assert is_untouched(model)
    with pytest.raises(HyperinitError, match=words):
        dequantized(stored)


TENSORS = {
    "q.weight": codes(4, 8),
    "q.weight_scale": scales(4, 1),
    "k.weight": codes(2, 8),
    "k.weight_scale": scales(),
}
Q, K = (TENSORS[f"{n}.weight"].astype(np.float32) * TENSORS[f"{n}.weight_scale"] for n in "qk")


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_scales_follow_a_copy(tmp_path, copied):
    stored, model = copied(open_checkpoint(saved(tmp_path, TENSORS))), model_for({"q": Q})
    load(model, {"q": stored["q.weight"]})
    assert_holds(model, {"q": Q})


def test_scales_follow_slices_joins_and_reshapes(tmp_path):
    stored = open_checkpoint(saved(tmp_path, TENSORS))
    fused = concat([stored["q.weight"][1:], stored["k.weight"]], 0).T.reshape(4, 10)
    load(model := Model({"w": drawn(4, 10)}), {"w": fused})
    assert_holds(model, {"w": np.concatenate([Q[1:], K]).T.reshape(4, 10)})
    assert np.asarray(stored["q.weight"]).tobytes() == TENSORS["q.weight"].tobytes()


def test_arrays_are_paired_too():
    load(model := model_for({"q.weight": Q, "k.weight": K}), TENSORS)
    assert_holds(model, {"q.weight": Q, "k.weight": K})


@pytest.mark.parametrize("dtype", [FLOAT8, "float32"])
@pytest.mark.parametrize("name", ["weight_scale", "factor"])
def test_a_model_that_takes_the_scale_gets_the_stored_values(tmp_path, dtype, name):
    stored = open_checkpoint(saved(tmp_path, TENSORS))
    weights = {"q.weight": TENSORS["q.weight"].astype(dtype), f"q.{name}": scales(4, 1)}
    checkpoint = {"q.weight": stored["q.weight"], f"q.{name}": stored["q.weight_scale"]}
    load(model := model_for(weights), checkpoint)
    assert_holds(model, weights)


def test_a_float8_model_with_no_place_for_the_scale_is_refused(tmp_path):
    stored = open_checkpoint(saved(tmp_path, TENSORS))
    with pytest.raises(HyperinitError, match=r"does not take 'q\.weight_scale'"):
        load(Model({"w": drawn(4, 8, dtype=FLOAT8)}), {"w": stored["q.weight"]})


def test_integers_beside_scales_are_not_dequantised(tmp_path):
    tensors = {"fc.qweight": np.ones((2, 2), np.int32), "fc.scales": scales(2)}
    with pytest.raises(HyperinitError, match="only float8 and MXFP4"):
        dequantized(open_checkpoint(saved(tmp_path, tensors)))


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("scheme", ["float8", "mxfp4"])
def test_a_rank_of_a_mixture_of_experts_reads_its_own_bytes(tmp_path, scheme, dim):
    if scheme == "float8":
        values, factors = codes(4, 512, 1024), scales(4, 4, 8)
        tensors = {"experts.up": values, "experts.up_scale_inv": factors}
        expected = product(values, factors, (1, 128, 128))
    else:
        blocks, exponents, values = mxfp4(4, 1024, 1024)
        tensors = {"experts.up_blocks": blocks, "experts.up_scales": exponents}
        expected = values.transpose(0, 2, 1)
    model = model_for({"experts.up": expected})
    report = load(model, saved(tmp_path, tensors), plan=ShardPlan(Mesh(ep=4), {"*": Shard(dim)}, 2))
    assert_holds(model, {"experts.up": np.split(expected, 4, dim)[2]})
    assert report.bytes_read <= 1.1 * sum(each.nbytes for each in tensors.values()) / 4


@pytest.mark.backend("torch")
def test_gpt_oss_gets_what_transformers_dequantises(tmp_path):
    import torch
    from transformers import GptOssConfig, GptOssForCausalLM
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 8, "vocab_size": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = GptOssConfig(num_hidden_layers=1, num_local_experts=4, **sizes, **heads)
    expected = GptOssForCausalLM(config).state_dict()
    tensors = {name: each.numpy() for name, each in expected.items()}
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        packed = mxfp4(*tensors.pop(name).transpose(0, 2, 1).shape)[:2]
        tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = packed
        expected[name] = convert_moe_packed_tensors(*map(torch.tensor, packed), dtype=torch.float32)
    with init_empty_weights():
        model = GptOssForCausalLM(config)
    load(model, saved(tmp_path, tensors, {"quant_method": "mxfp4"}), unexpected="error")
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


def test_fbgemms_scales_across_stacked_experts_are_refused(tmp_path):
    tensors = {"down_proj": codes(2, 8, 4), "down_proj_scale": scales(2, 4, 1)}
    folder = saved(tmp_path, tensors, {"quant_method": "fbgemm_fp8"})
    with pytest.raises(HyperinitError, match="columns as if they were of rows"):
        load(Model({"down_proj": drawn(2, 8, 4)}), folder)


def test_the_debug_log_tells_what_a_load_did(tmp_path, caplog):
    caplog.set_level("DEBUG", "hyperinit")
    plan = ShardPlan(Mesh(tp=1), {"*.q.*": Shard(1), "*": Shard(0)})
    load(model_for({"body.q.weight": Q, "body.k.weight": K}), saved(tmp_path, TENSORS), plan=plan)
    for words in (
        "came first for so many tensors: {'*.q.*': 1, '*': 1}",
        "2 stored tensors will be dequantised",
        "Found 2 of 2 tensors among 2 stored ones, saved by an unknown framework",
        "has '' where the model has 'body.'",
        "Opened and planned in",
        "filled 2 tensors of 192 bytes and mapped 0, read 68 bytes",
    ):
        assert words in caplog.text

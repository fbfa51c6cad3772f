"""Writes DeepSeek-V3's published tensors as sparse files: real headers, and holes for values."""

import json
import math

from benchmarks.measure import scratch

FILES, LAYERS, DENSE_LAYERS, EXPERTS = 160, 61, 3, 256
HIDDEN, VOCABULARY, BLOCK = 7168, 129280, 128
_ITEMSIZES = {"F32": 4, "BF16": 2, "F8_E4M3": 1}
_QUANTIZATION = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [BLOCK, BLOCK]}


def _linear(name, *shape):
    yield f"{name}.weight", "F8_E4M3", shape
    yield f"{name}.weight_scale_inv", "F32", [math.ceil(size / BLOCK) for size in shape]


def _mlp(name, inner):
    yield from _linear(f"{name}.gate_proj", inner, HIDDEN)
    yield from _linear(f"{name}.up_proj", inner, HIDDEN)
    yield from _linear(f"{name}.down_proj", HIDDEN, inner)


def _layer(number):
    yield from _linear("self_attn.q_a_proj", 1536, HIDDEN)
    yield from _linear("self_attn.q_b_proj", 24576, 1536)
    yield from _linear("self_attn.kv_a_proj_with_mqa", 576, HIDDEN)
    yield from _linear("self_attn.kv_b_proj", 32768, 512)
    yield from _linear("self_attn.o_proj", HIDDEN, 16384)
    norms = {"input": HIDDEN, "post_attention": HIDDEN}
    norms |= {"self_attn.q_a": 1536, "self_attn.kv_a": 512}
    yield from ((f"{name}_layernorm.weight", "BF16", [size]) for name, size in norms.items())
    if number < DENSE_LAYERS:
        yield from _mlp("mlp", 18432)
        return
    yield "mlp.gate.weight", "BF16", [EXPERTS, HIDDEN]
    yield "mlp.gate.e_score_correction_bias", "F32", [EXPERTS]
    yield from _mlp("mlp.shared_experts", 2048)
    for expert in range(EXPERTS):
        yield from _mlp(f"mlp.experts.{expert}", 2048)


def _tensors():
    yield "model.embed_tokens.weight", "BF16", [VOCABULARY, HIDDEN]
    for number in range(LAYERS + 1):  # The last predicts a second token, and is not loaded.
        yield from ((f"model.layers.{number}.{name}", *rest) for name, *rest in _layer(number))
    yield "model.norm.weight", "BF16", [HIDDEN]
    yield "lm_head.weight", "BF16", [VOCABULARY, HIDDEN]


def _write_sparse(path, tensors):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    # In the order of safetensors' own writer, which would need the 690 GB.
    for name, dtype, shape in sorted(tensors, key=lambda each: (-_ITEMSIZES[each[1]], each[0])):
        start, end = end, end + math.prod(shape) * _ITEMSIZES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)


def save():
    (folder := scratch() / "deepseek").mkdir()
    tensors, weight_map = list(_tensors()), {}
    for number in range(FILES):
        name = f"model-{number + 1:05}-of-{FILES:06}.safetensors"
        own = tensors[len(tensors) * number // FILES : len(tensors) * (number + 1) // FILES]
        _write_sparse(folder / name, own)
        weight_map |= {each[0]: name for each in own}
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    config = {"model_type": "deepseek_v3", "quantization_config": _QUANTIZATION}
    (folder / "config.json").write_text(json.dumps(config))

"""Small models of transformers, saved with every weight moved off its initial value."""

import pytest
import torch
import transformers
from torch.distributed.tensor import DTensor

import hyperinit
from zoo.pretrained.compare import RANK, RANKS, moved

VERSION_4 = transformers.__version__.startswith("4.")
since_version_5 = pytest.mark.skipif(VERSION_4, reason="transformers 4 has no such rule.")

TOKENS = torch.arange(8)[None]
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
TEXT = {**SIZES, "vocab_size": 64, "num_hidden_layers": 4, "num_key_value_heads": 2}


def llama(**changes):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT | changes))


def mixtral(**changes):
    config = transformers.MixtralConfig(**{**TEXT, "num_local_experts": 12} | changes)
    return transformers.MixtralForCausalLM(config)


def llava():
    vision = transformers.CLIPVisionConfig(**SIZES, num_hidden_layers=1, image_size=32)
    config = transformers.LlavaConfig(vision_config=vision, text_config=llama().config)
    return transformers.LlavaForConditionalGeneration(config)


def t5(**changes):
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=64, **sizes, **changes)
    return transformers.T5ForConditionalGeneration(config)


def saved(model, folder, **options):
    """The model as the library's own loader gives it."""
    moved(model).save_pretrained(folder, **options)
    return type(model).from_pretrained(folder)


def deferred(build):
    with hyperinit.init_empty_weights(backend="torch"):
        return build()


def assert_same(model, expected):
    """Bit for bit, with buffers that are not saved. A sharded model has one rank's rows."""
    ours, theirs = (each.state_dict() | dict(each.named_buffers()) for each in (model, expected))
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        whole = theirs[name]
        if isinstance(tensor, DTensor):
            rows = -(-len(whole) // RANKS)
            tensor, whole = tensor.to_local(), whole[RANK * rows : (RANK + 1) * rows]
        assert tensor.dtype == whole.dtype, name
        assert torch.equal(tensor, whole), name

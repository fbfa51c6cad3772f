"""PEFT's LoRA, with its variants and initialisers, on a small deferred Llama."""

from __future__ import annotations

from functools import partial
from typing import Any

import peft
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from zoo.cases import Case

_OPTIONS: dict[str, dict[str, Any]] = {
    "lora": {},
    "all linear": {"target_modules": "all-linear"},
    "embedding": {"target_modules": ["embed_tokens", "q_proj"]},
    "modules to save": {"modules_to_save": ["lm_head"]},
    "trainable tokens": {"trainable_token_indices": [1, 5]},
    "bias": {"lora_bias": True, "bias": "all"},
    "rslora": {"use_rslora": True},
    "dora": {"use_dora": True},
    "layer replication": {"layer_replication": [(0, 2), (1, 2)]},
    **{
        f"init {name}": {"init_lora_weights": name}
        for name in (
            False,
            "gaussian",
            "orthogonal",
            "olora",
            "pissa",
            "pissa_niter_2",
            "mica",
            "nora",
        )
    },
}


def cases() -> list[Case]:
    found = [Case(name, partial(_adapted, **options), 6) for name, options in _OPTIONS.items()]
    return [*found, Case("bfloat16", partial(_adapted, torch.bfloat16), 6)]


def _adapted(dtype: torch.dtype = torch.float32, **options: Any) -> peft.PeftModel:
    config = LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        attention_bias=True,
    )
    lora = peft.LoraConfig(r=4, task_type="CAUSAL_LM", **options)
    return peft.get_peft_model(
        LlamaForCausalLM(config).to(dtype), lora, autocast_adapter_dtype=False
    )

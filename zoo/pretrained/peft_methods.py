"""An adapter of each of PEFT's methods, and some of LoRA's options, on a small Llama."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from transformers import LlamaConfig, LlamaForCausalLM

from zoo.pretrained.compare import Saved, moved

# What a method needs beyond its defaults, to fit so small a model.
_NEEDS: dict[str, dict[str, Any]] = {
    "ADALORA": {"total_step": 10},
    "ADAMSS": {"r": 8, "num_subspaces": 2},
    "ADAPTION_PROMPT": {"adapter_len": 4, "adapter_layers": 1, "target_modules": None},
    "C3A": {"block_size": 8},
    "CARTRIDGE": {"num_frozen_tokens": 1},
    "CPT": {"cpt_token_ids": [1, 2, 3, 4]},
    "FOURIERFT": {"n_frequency": 16},
    "IA3": {"feedforward_modules": []},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "MISS": {"r": 4},
    "OFT": {"oft_block_size": 8},
    "SHADOW": {"target_modules": None},
    "PSOFT": {"r": 4},
    "P_TUNING": {"encoder_hidden_size": 16},
    "RANDLORA": {"r": 4},
    "ROAD": {"group_size": 8},
    "SHIRA": {"r": 2},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [1, 5]},
    "VBLORA": {"vector_length": 8, "num_vectors": 8},
    "WAVEFT": {"n_frequency": 16},
}
_VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "LORA, DoRA": ("LORA", {"use_dora": True}),
    "LORA, PiSSA": ("LORA", {"init_lora_weights": "pissa"}),
    "LORA, OLoRA": ("LORA", {"init_lora_weights": "olora"}),
    "LORA, modules to save": ("LORA", {"modules_to_save": ["lm_head", "norm"]}),
    "LORA, embedding": ("LORA", {"target_modules": ["embed_tokens", "q_proj"]}),
    "LORA, trainable tokens": ("LORA", {"trainable_token_indices": [1, 5]}),
    "LORA, bias": ("LORA", {"bias": "all"}),
    "VBLORA, top weights only": ("VBLORA", {"save_only_topk_weights": True}),
}


def cases() -> dict[str, Saved]:
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    methods = {each.value: (each.value, {}) for each in peft.PEFT_TYPE_TO_CONFIG_MAPPING}
    return {name: case(*how) for name, how in sorted((methods | _VARIANTS).items())}


def case(method: str, options: dict[str, Any]) -> Saved:
    def base(folder: Path) -> LlamaForCausalLM:
        return LlamaForCausalLM.from_pretrained(folder / "base", use_cache=False)

    def save(folder: Path) -> None:
        moved(_llama()).save_pretrained(folder / "base")
        more = _experts(base, folder) if method == "XLORA" else {}
        adapted = peft.get_peft_model(base(folder), _configuration(method, options | more))
        moved(adapted, only_trainable=True).save_pretrained(folder / "adapter")

    return Saved(
        save,
        theirs=lambda folder: peft.PeftModel.from_pretrained(base(folder), folder / "adapter"),
        empty=lambda f: peft.get_peft_model(
            base(f), peft.PeftConfig.from_pretrained(f / "adapter")
        ),
        checkpoint="adapter",
        output=_logits,
    )


def _experts(base: Callable[[Path], LlamaForCausalLM], folder: Path) -> dict[str, Any]:
    """X-LoRA mixes adapters that were saved before."""
    for name in "01":
        expert = peft.get_peft_model(base(folder), _configuration("LORA", {}))
        moved(expert, only_trainable=True).save_pretrained(folder / name)
    return {"hidden_size": 32, "adapters": {name: str(folder / name) for name in "01"}}


def _llama() -> LlamaForCausalLM:
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48}
    return LlamaForCausalLM(
        LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=4, attention_bias=True)
    )


def _configuration(method: str, options: dict[str, Any]) -> peft.PeftConfig:
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method]
    usual = {"target_modules": ["q_proj", "v_proj"], "num_virtual_tokens": 4}
    taken = {each.name: usual[each.name] for each in dataclasses.fields(kind) if each.name in usual}
    return kind(task_type="CAUSAL_LM", **taken | _NEEDS.get(method, {}) | options)


def _logits(model: peft.PeftModel) -> torch.Tensor:
    tokens = torch.arange(8)[None]
    by_task = model.active_peft_config.peft_type in ("POLY", "MULTITASK_PROMPT_TUNING")
    more = {"task_ids": torch.zeros(1, dtype=torch.long)} if by_task else {}
    return model(input_ids=tokens, attention_mask=torch.ones_like(tokens), **more).logits

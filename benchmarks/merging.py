"""Merging the files that two ranks saved of a 2.2 GiB mixture of experts into save_pretrained's."""

import filecmp
import os
import shutil

import torch
import torch.distributed.tensor  # torch.load needs it to rebuild a DTensor.
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import hyperinit.libraries.transformers.saving  # noqa: F401 (imports are not measured)
from benchmarks.measure import clock, note, scratch
from hyperinit.cli import main
from tests.ranks import ROOT, run_ranks

CONFIG = Qwen3MoeConfig(
    vocab_size=72_000,
    hidden_size=1024,
    moe_intermediate_size=512,
    num_attention_heads=8,
    num_key_value_heads=2,
    num_hidden_layers=4,
    num_experts=68,
    num_experts_per_tok=2,
)


def _merge(how):
    folder = scratch().resolve() / "merging"
    if not folder.exists():
        with torch.device("meta"):
            model = Qwen3MoeForCausalLM(CONFIG)
        CONFIG.architectures, CONFIG.dtype = [type(model).__name__], "bfloat16"
        for part in (CONFIG, model.generation_config):
            part.save_pretrained(folder / "base")
        run_ranks(ROOT / "tests" / "cli" / "moe_ranks.py", 2, folder, "50GB", timeout=1800)
    out, expected = folder / "out", folder / "saved-50GB"
    with clock():
        how(folder, out)
    names = sorted(os.listdir(expected))
    assert filecmp.cmpfiles(out, expected, sorted(os.listdir(out)), shallow=False)[0] == names
    note(held=(out / "model.safetensors").stat().st_size)
    shutil.rmtree(out)


def _convert(folder, out):
    assert main(["convert", str(folder / "actor"), str(out), "--like", str(folder / "base")]) == 0


def _in_memory(folder, out):
    """As trainers' own scripts do."""
    ranks = [torch.load(file) for file in sorted((folder / "actor").glob("model_*.pt"))]
    whole = {
        name: torch.cat([rank.pop(name).to_local() for rank in ranks]) for name in list(ranks[0])
    }
    with torch.device("meta"):
        model = Qwen3MoeForCausalLM(Qwen3MoeConfig.from_pretrained(folder / "base"))
    model.load_state_dict(whole, assign=True)
    model.save_pretrained(out)


def ours():
    _merge(_convert)


def in_memory():
    _merge(_in_memory)

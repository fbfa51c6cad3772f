"""One rank's load of transformers' mixtures of experts, which are stored expert by expert."""

import zlib

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import AutoConfig, AutoModelForCausalLM, DeepseekV3Config, Qwen3MoeConfig
from transformers.distributed import DistributedConfig

import hyperinit
from benchmarks.initializing import deferred, note_held
from benchmarks.measure import clock, note, scratch
from hyperinit import Mesh, Shard, ShardPlan

QWEN = {
    "vocab_size": 32000,
    "hidden_size": 256,
    "moe_intermediate_size": 96,  # as in Qwen3-30B-A3B, 3/8 of the hidden size
    "num_hidden_layers": 24,
    "num_experts": 128,
    "num_attention_heads": 8,
}
TINY_QWEN = {**QWEN, "vocab_size": 8, "num_hidden_layers": 1, "num_experts": 8}
QWEN_RANKS, DEEPSEEK_RANKS = 8, 256


def _empty(config):
    return deferred(lambda: AutoModelForCausalLM.from_config(config, dtype="bfloat16"))


def save_qwen():
    for name, sizes in {"qwen": QWEN, "tiny qwen": TINY_QWEN}.items():
        model = hyperinit.materialize(_empty(Qwen3MoeConfig(**sizes)), seed=0)
        model.save_pretrained(scratch() / name)


def _transformers(folder):
    sharded = DistributedConfig(fsdp_size=QWEN_RANKS)
    return AutoModelForCausalLM.from_pretrained(folder, distributed_config=sharded)


def _ours(folder):
    return hyperinit.materialize(deferred(_transformers, folder))


def _ours_with_load(folder):
    model = _empty(AutoConfig.from_pretrained(folder))
    for part in (*model.model.layers, model):
        fully_shard(part)
    hyperinit.load(model, folder)
    return model


def qwen(loader):
    dist.init_process_group("fake", rank=3, world_size=QWEN_RANKS, store=FakeStore())
    load = globals()[f"_{loader}"]
    load(scratch() / "tiny qwen")
    with clock():
        model = load(scratch() / "qwen")
    checksum = 0
    for weight in model.state_dict().values():
        checksum = zlib.crc32(weight.to_local().view(torch.uint8).numpy(), checksum)
    note(checksum=checksum)


def deepseek(defer):
    """With ``defer``, every name, shape and scale is checked, and no value is read."""
    model = _empty(DeepseekV3Config())
    plan = ShardPlan(Mesh(dp=DEEPSEEK_RANKS), {"*proj*": Shard(0), "*.weight": Shard(0)}, rank=100)
    with clock():
        hyperinit.load(model, scratch() / "deepseek", plan=plan, defer=defer)
    if not defer:
        note_held(model)

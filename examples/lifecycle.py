"""A model's whole life: build, shard, fill, train, save, resume on another layout, and export.

    torchrun --nproc-per-node 2 examples/lifecycle.py run --until 5
    torchrun --nproc-per-node 3 examples/lifecycle.py run --until 10
    hyperinit convert run/step-0010 run/hub --dtype bfloat16

It needs torch and transformers, and runs on the CPU.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import hyperinit

CONFIG = LlamaConfig(
    vocab_size=100, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
)


def build():
    with hyperinit.init_empty_weights():
        model = LlamaForCausalLM(CONFIG)

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)

    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=20)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}


def fill(state, folder):
    if finished := sorted(folder.glob("step-*/.metadata")):
        hyperinit.load(state, finished[-1].parent)
    else:
        hyperinit.materialize(state["model"], seed=0)
    hyperinit.verify(state["model"])


def train(state, until):
    while state["step"] < until:
        # Six sequences that count upwards, whatever the number of ranks.
        batch = (state["step"] + torch.arange(6 * 16).reshape(6, 16)) % CONFIG.vocab_size
        tokens = batch.chunk(dist.get_world_size())[dist.get_rank()]
        loss = state["model"](tokens, labels=tokens).loss
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
        state["step"] += 1

        total = loss.detach()
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(f"step {state['step']}: loss {total / dist.get_world_size():.5f}")


def save(state, folder):
    path = folder / f"step-{state['step']:04}"
    weights, moments = get_state_dict(state["model"], state["optimizer"])
    dcp.save({**state, "model": weights, "optimizer": moments}, checkpoint_id=path)
    if dist.get_rank() == 0:
        CONFIG.save_pretrained(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="where checkpoints are kept")
    parser.add_argument("--until", type=int, default=10, help="the step to stop at")
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    state = build()
    fill(state, arguments.folder)
    train(state, arguments.until)
    save(state, arguments.folder)
    dist.destroy_process_group()

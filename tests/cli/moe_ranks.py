"""Trains the model that FOLDER/base describes for a step under FSDP2, and saves it by rank.

Rank 0 also saves the gathered model with ``save_pretrained``, once for each given shard size.
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM

import hyperinit

folder, *shard_sizes = sys.argv[1:]
folder, rank, size = Path(folder), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", os.environ["INIT_METHOD"], rank=rank, world_size=size)
mesh = init_device_mesh("cpu", (size,))


def empty_model():
    with hyperinit.init_empty_weights():
        config = AutoConfig.from_pretrained(folder / "base")
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


model = empty_model()
for module in (*model.model.layers, model):
    fully_shard(module, mesh=mesh)
hyperinit.materialize(model, seed=0)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
tokens = torch.arange(8)[None] + rank
model(tokens, labels=tokens).loss.backward()
optimizer.step()
optimizer.zero_grad()

state = model.state_dict()
(folder / "actor").mkdir(exist_ok=True)
for name, part in (("model", state), ("optim", optimizer.state_dict())):  # as verl names them
    torch.save(part, folder / "actor" / f"{name}_world_size_{size}_rank_{rank}.pt")
if len(shard_sizes) > 1:
    dcp.save({"model": state}, checkpoint_id=folder / "dcp")

whole = {}
for name, tensor in state.items():
    gathered = tensor.full_tensor()
    if rank == 0:
        whole[name] = gathered.clone()  # without the padding of uneven shards
dist.destroy_process_group()
if rank == 0:
    model = empty_model()
    model.load_state_dict(whole, assign=True)
    model.tie_weights()
    for shard_size in shard_sizes:
        model.save_pretrained(folder / f"saved-{shard_size}", max_shard_size=shard_size)

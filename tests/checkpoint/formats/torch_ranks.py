"""Saves one state dict with torch.distributed.checkpoint, on four ranks."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
dist.init_process_group("gloo", os.environ["INIT_METHOD"], rank=rank, world_size=4)
line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
weights = torch.load(folder / "whole.pt")
layouts = {
    "ten_rows": (line, [Shard(0)]),
    "six_rows": (line, [Shard(0)]),
    "columns": (line, [Shard(1)]),
    "grid": (grid, [Shard(0), Shard(1)]),
    "twice": (grid, [Shard(0), Shard(0)]),
    "half_replicated": (grid, [Replicate(), Shard(1)]),
}
for name, layout in layouts.items():
    weights[name] = distribute_tensor(weights[name], *layout, src_data_rank=None)
state = {"model": weights, "optimizer": {"state": [{"exp_avg": weights["grid"]}], "lr": 0.1}}
dcp.save(state, checkpoint_id=folder / "together")
dcp.save(state, checkpoint_id=folder / "apart", use_collectives=False)
rows = {name: weights[name] for name in ("ten_rows", "columns")}
dcp.save(rows, storage_writer=dcp.HuggingFaceStorageWriter(folder / "hf", save_distributed=True))
safetensors = dcp.filesystem.SerializationFormat.SAFETENSORS
dcp.save(rows, storage_writer=dcp.FileSystemWriter(folder / "st", serialization_format=safetensors))
torch.save({"grid": weights["grid"]}, folder / f"dtensor{rank}.pt")
dist.barrier()
dist.destroy_process_group()

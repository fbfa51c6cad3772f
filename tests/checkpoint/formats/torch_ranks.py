"""Saves one state dict on four ranks: with torch.distributed.checkpoint, and rank by rank."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor, sharding_spec
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
dist.init_process_group("gloo", os.environ["INIT_METHOD"], rank=rank, world_size=4)
line, grid = (
    init_device_mesh("cpu", (4,)),
    init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")),
)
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
state["optimizer"]["param_groups"] = [{"betas": (0.9, 0.99), "params": ["a", "b"]}]
dcp.save(state, checkpoint_id=folder / "together")
dcp.save(state, checkpoint_id=folder / "apart", use_collectives=False)
rows = {name: weights[name] for name in ("ten_rows", "columns")}
numbers = {
    name: 1 + index % 2 for index, name in enumerate(weights) if name not in ("empty", "transposed")
}
for name, options in [
    ("hf", {"fqn_to_index_mapping": numbers}),
    ("both", {"enable_consolidation": True}),
]:
    writer = dcp.HuggingFaceStorageWriter(folder / name, save_distributed=True, **options)
    dcp.save(
        {key: weights[key] for key in numbers} if name == "hf" else rows, storage_writer=writer
    )
safetensors = dcp.filesystem.SerializationFormat.SAFETENSORS
dcp.save(rows, storage_writer=dcp.FileSystemWriter(folder / "st", serialization_format=safetensors))
torch.save({"grid": weights["grid"]}, folder / f"dtensor{rank}.pt")


def save_by_rank(name, state, stem="model_world_size_4_rank_"):
    (folder / name).mkdir(exist_ok=True)
    torch.save(state, folder / name / f"{stem}{rank}.pt")


save_by_rank("verl", weights)
save_by_rank("verl", state["optimizer"], "optim_world_size_4_rank_")
save_by_rank("verl", {"rng": torch.tensor(rank)}, "extra_state_world_size_4_rank_")

# FSDP2 over tensor parallelism, with rows that do not divide evenly.
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(3, 10), torch.nn.Linear(10, 3), torch.nn.BatchNorm1d(3))
expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
parallelize_module(model, grid["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
engines = fully_shard(model, mesh=grid["dp"]).state_dict()
expected |= dict.fromkeys(
    ["fused", "fused_twice", "sharded", "columns_sharded"], torch.randn(12, 5)
)
for name, mesh, placements in [
    ("fused", line, [_StridedShard(0, split_factor=3)]),
    ("fused_twice", grid, [Shard(0), _StridedShard(0, split_factor=2)]),
]:
    engines[name] = distribute_tensor(expected[name], mesh, placements, src_data_rank=None)
for name, dim in [("sharded", 0), ("columns_sharded", 1)]:
    spec = sharding_spec.ChunkShardingSpec(dim, [f"rank:{each}/cpu" for each in (2, 0, 1)])
    engines[name] = sharded_tensor.empty(spec, 12, 5)
    for shard in engines[name].local_shards():
        start, length = shard.metadata.shard_offsets[dim], shard.metadata.shard_sizes[dim]
        shard.tensor.copy_(expected[name].narrow(dim, start, length))
# Each pipeline stage has a mesh and names of its own.
expected |= {f"stage{stage}": torch.randn(5, 2) for stage in range(2)}
stage = f"stage{rank // 2}"
engines[stage] = distribute_tensor(expected[stage], grid["tp"], [Shard(0)], src_data_rank=None)
save_by_rank("engines", {"model": engines}, "step9-rank")
if rank == 0:
    torch.save(expected, folder / "engines.pt")

# Each pair of ranks has experts of its own, and their DTensor does not say so.
experts = torch.arange(8.0).reshape(4, 2)
twice = [_StridedShard(0, split_factor=2)] * 2
odd = {
    "experts": DTensor.from_local(experts[[rank]], grid["tp"], [Shard(0)]),
    "count": torch.tensor([rank]),
    "partial": DTensor.from_local(torch.ones(2), line, [Partial()]),
    "ambiguous": distribute_tensor(torch.randn(8), grid, twice, src_data_rank=None),
}
save_by_rank("odd", odd)
dist.barrier()
dist.destroy_process_group()

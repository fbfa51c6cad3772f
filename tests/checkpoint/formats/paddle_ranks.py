"""Saves one state dict with paddle.distributed.save_state_dict, on two ranks."""

import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed.flex_checkpoint.dcp.sharded_weight import ShardedWeight

folder = Path(sys.argv[1])
dist.init_parallel_env()
rank, mesh = dist.get_rank(), dist.ProcessMesh([0, 1], dim_names=["x"])
whole = {name: paddle.to_tensor(array) for name, array in np.load(folder / "whole.npz").items()}
layouts = {"rows": dist.Shard(0), "columns": dist.Shard(1), "replicated": dist.Replicate()}
weights = {
    name: dist.shard_tensor(tensor, mesh, [layouts[name]]) if name in layouts else tensor
    for name, tensor in whole.items()
}
dist.save_state_dict({"model": weights}, str(folder / "pickled"))
dist.save_state_dict({"model": weights}, str(folder / "safetensors"), safetensors=True)

# As sharded optimizers save: each rank has a run of the flattened tensor.
rows, run = whole["rows"], [slice(0, 4), slice(4, 15)][rank]
flat = ShardedWeight("rows", rows.flatten()[run], (5, 3), (5, 3), (0, 0), True, run)
dist.save_state_dict({"rows": flat}, str(folder / "flattened"))
dist.barrier()

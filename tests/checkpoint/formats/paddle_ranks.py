"""Saves on two ranks: with paddle.distributed.save_state_dict, and a file for each rank."""

import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import fleet
from paddle.distributed.flex_checkpoint.dcp.sharded_weight import ShardedWeight

folder = Path(sys.argv[1])
strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 2, "pp_degree": 1}
fleet.init(is_collective=True, strategy=strategy)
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

layers = fleet.meta_parallel
model = paddle.nn.LayerDict(
    {
        "embedding": layers.VocabParallelEmbedding(6, 4),
        "up": layers.ColumnParallelLinear(4, 8, has_bias=True),
        "gate_up_fused_proj": layers.ColumnParallelLinear(4, 12, has_bias=False),
        "down": layers.RowParallelLinear(8, 4),
        "norm": paddle.nn.LayerNorm(4),
    }
)
expected = dict(np.load(folder / "layers.npz"))
for name, parameter in model.state_dict().items():
    value, axis = expected[name], getattr(parameter, "split_axis", None)
    segments = np.split(value, 2, 1) if "fused" in name else [value]
    if value.shape != tuple(parameter.shape):
        value = np.concatenate([np.split(each, 2, axis)[rank] for each in segments], axis)
    parameter.set_value(value)
state = model.state_dict()
paddle.save(state, str(folder / "tp" / f"model_state.tp{rank:02}.pdparams"))
paddle.save({"moment": state["up.bias"]}, str(folder / "tp" / f"optimizer.tp{rank:02}.pdopt"))
names = list(state)
for stage, own in enumerate([names[:4], names[3:]]):  # The stages share one, as in a tie.
    file = folder / "tp_pp" / f"model_state.tp{rank:02}_pp{stage:02}.pdparams"
    paddle.save({name: state[name] for name in own}, str(file))
dist.barrier()

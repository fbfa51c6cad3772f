"""One rank of test_hyper_parallel.py. The oracle is the engine's own split of a whole model."""

import os

import pytest
import torch
from torch import distributed, nn

import hyperinit

INPUTS = torch.linspace(-1, 1, 16).reshape(2, 8)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8, bias=False)
        self.table = nn.Embedding(16, 8, padding_idx=9)
        self.fused = nn.Parameter(torch.cat([torch.randn(4, 8), torch.rand(4, 8)]))

    def forward(self, inputs):
        return self.down(self.up(inputs).tanh()) @ self.fused + self.table.weight.sum(0)


def deferred(shard=lambda model: model):
    with hyperinit.init_empty_weights():
        return shard(Network())


def filled(model, seed=3):
    return hyperinit.materialize(model, seed=seed)


def engines():
    import hyper_parallel as hp
    from hyper_parallel.core.fully_shard.api import fully_shard
    from hyper_parallel.core.placement_types import Replicate, Shard
    from hyper_parallel.core.shard.sharding_plan import ShardingPlan

    size = distributed.get_world_size()
    mesh = hp.init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("dp", "tp"))

    def shard_module(model):
        plan = {name: (Replicate(), Shard(int("down" in name))) for name in model.state_dict()}
        return hp.shard_module(model, mesh, ShardingPlan(plan=plan))

    def hsdp(model):
        return hp.hsdp(model, threshold=0, enable_grad_accumulation=True)

    return {
        "fully_shard": lambda model: fully_shard(model, mesh=mesh, device=torch.device("cpu")),
        "hsdp": hsdp,
        "shard_module": shard_module,
        "both": lambda model: hp.hsdp(shard_module(model), threshold=0),
    }


def shards(model, sign=1):
    parameters = model.named_parameters()
    return {n: sign * getattr(p, "_local_tensor", p).detach() for n, p in parameters}


def gradients(model):
    model(INPUTS.clone().requires_grad_()).sum().backward()
    return [getattr(each.grad, "_local_tensor", each.grad) for each in model.parameters()]


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def check(name, shard):
    stored, expected = filled(deferred()).state_dict(), shards(shard(filled(deferred())))
    for model in (filled(shard(deferred())), filled(deferred(shard))):
        same(shards(model), expected)
        hyperinit.verify(model)
        if name in ("fully_shard", "hsdp"):
            with torch.no_grad():
                torch.testing.assert_close(model(INPUTS), filled(deferred())(INPUTS))
        hyperinit.load(model, {key: -values for key, values in stored.items()})
        same(shards(model, sign=-1), expected)

    if name == "fully_shard":  # With gradients on, the engine's hsdp cannot gather over gloo.
        ours, theirs = filled(shard(deferred())), shard(filled(deferred()))
        same(gradients(theirs), gradients(ours))

    model, lazy = shard(deferred()), deferred()
    hyperinit.load(model, stored)
    hyperinit.load(lazy, stored, defer=True)
    same(shards(model), expected)
    same(shards(hyperinit.materialize(shard(lazy))), expected)

    def written(model):
        shard(model).up.weight.data.normal_()
        return model

    for model in (written(deferred()), deferred(written)):
        with pytest.raises(hyperinit.HyperinitError, match=r"'up\.weight' was written"):
            filled(model)


if __name__ == "__main__":
    os.environ["HYPER_PARALLEL_PLATFORM"] = "torch"
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    distributed.init_process_group("gloo", os.environ["INIT_METHOD"], rank=rank, world_size=size)
    for name, shard in engines().items():
        print(name, flush=True)
        check(name, shard)
    distributed.destroy_process_group()

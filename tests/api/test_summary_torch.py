"""`summary` of real PyTorch models. One process plays each rank, with PyTorch's fake group."""

from contextlib import contextmanager

import pytest

import hyperinit

pytestmark = pytest.mark.backend("torch")


@contextmanager
def playing(rank, world_size):
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    try:
        yield
    finally:
        dist.destroy_process_group()


def test_recipes_and_ties():
    from torch import nn

    with hyperinit.init_empty_weights(backend="torch"):
        model = nn.Sequential(nn.Embedding(10, 4, padding_idx=3), nn.Linear(4, 10), nn.LayerNorm(4))
        model[1].weight = model[0].weight
        nn.init.trunc_normal_(model[1].bias, std=0.02)
        model.append(nn.Linear(4, 4, bias=False))
        nn.init.orthogonal_(model[3].weight)
    lines = [" ".join(line.split()) for line in str(hyperinit.summary(model)).splitlines()]
    assert lines[4:9] == [
        "0.weight [10, 4] float32 160 B normal(0, 1), row 3 = 0",
        "= 1.weight",
        "1.bias [10] float32 40 B truncated_normal(0, 0.02, -2, 2)",
        "2.weight [4] float32 16 B ones",
        "2.bias [4] float32 16 B zeros",
    ]
    assert lines[9].startswith("! 3.weight [4, 4] float32 64 B [whole 64 B] orthogonal")
    assert all(parameter.is_meta for parameter in model.parameters())


def test_every_rank_knows_what_all_get_under_fsdp_over_tensor_parallelism():
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    promises, held = [], []
    for rank in range(6):
        with playing(rank, 6):
            dp, tp = f"dp{rank}", f"tp{rank}"  # Equal meshes would meet another rank's in caches.
            mesh = init_device_mesh("cpu", (3, 2), mesh_dim_names=(dp, tp))
            with hyperinit.init_empty_weights(backend="torch"):
                model = nn.Sequential(nn.Linear(7, 8), nn.Linear(8, 7), nn.BatchNorm1d(7))
            parallelize_module(model, mesh[tp], {"0": ColwiseParallel(), "1": RowwiseParallel()})
            fully_shard(model, mesh=mesh[dp])
            promises.append(hyperinit.summary(model).bytes_per_rank)
            hyperinit.materialize(model, seed=0)
            promises.append(hyperinit.summary(model).bytes_per_rank)
            shards = [parameter.to_local() for parameter in model.parameters()]
            held.append(sum(tensor.nbytes for tensor in [*shards, *model.buffers()]))
    assert len(set(held)) > 1
    assert promises == [held] * 12

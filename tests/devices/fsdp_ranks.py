"""One rank of test_ranks.py: FSDP2 on a real process group, against the whole model."""

import os
from functools import partial

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import hyperinit
from tests.ranks import report


def deferred():
    with hyperinit.init_empty_weights():
        model = nn.Sequential(nn.Embedding(4099, 256), nn.LayerNorm(256), nn.Linear(256, 4099))
        model[2].weight = model[0].weight
    return model


def whole(device="cpu"):
    return hyperinit.materialize(deferred(), seed=0, device=device)


def sharded(**options):
    return fully_shard(deferred(), mesh=mesh, **options)


def loss_of(model):
    return model(torch.arange(8, device=device)).square().mean()


def assert_sound(model, shards_on):
    for ours, expected in zip(model.parameters(), whole().parameters(), strict=True):
        assert ours.to_local().device == shards_on
        assert torch.equal(ours.to_local().cpu(), expected.chunk(mesh.size())[dist.get_rank()])
    hyperinit.verify(model)
    loss = loss_of(model)
    loss.backward()
    torch.testing.assert_close(loss, loss_of(whole(device)))


def materialize():
    assert_sound(hyperinit.materialize(sharded(), seed=0), device)


def offload():
    policy = CPUOffloadPolicy(pin_memory=device.type != "cpu")
    model = hyperinit.materialize(sharded(offload_policy=policy), seed=0)
    assert_sound(model, torch.device("cpu"))


def load(share):
    if dist.get_rank() == 0:
        torch.save(whole().state_dict(), f"model-{share}.pt")
    dist.barrier()
    hyperinit.load(model := sharded(), f"model-{share}.pt", share=share)
    assert_sound(model, device)


def distributed_checkpoint():
    dcp.save(hyperinit.materialize(sharded(), seed=0).state_dict(), checkpoint_id="saved")
    hyperinit.load(model := sharded(), "saved")
    assert_sound(model, device)


CHECKS = {
    "materialize": materialize,
    "offload": offload,
    "load": partial(load, share=False),
    "share": partial(load, share=True),
    "distributed_checkpoint": distributed_checkpoint,
}

if __name__ == "__main__":
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device, backend = torch.device("cpu"), "gloo"
    if torch.cuda.is_available():
        device, backend = torch.device("cuda", rank), "nccl"
        torch.cuda.set_device(device)
    dist.init_process_group(backend, os.environ["INIT_METHOD"], rank=rank, world_size=world_size)
    mesh = init_device_mesh(device.type, (world_size,))
    report(CHECKS)
    dist.destroy_process_group()

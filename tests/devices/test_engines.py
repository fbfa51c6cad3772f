"""FSDP2 and collectives on a group that, like NCCL's, takes the accelerator's tensors only."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from hyperinit import init_empty_weights, load, materialize


@pytest.fixture(scope="module")
def mesh(device):
    """This process is rank 1 of 2, and its collectives do nothing."""
    from torch.testing._internal.distributed import fake_pg

    dist.Backend.register_backend(
        "lone", fake_pg._create_fake_pg, extended_api=True, devices=[device.type]
    )
    dist.init_process_group(f"{device.type}:lone", rank=1, world_size=2, store=dist.HashStore())
    yield init_device_mesh(device.type, (2,))
    dist.destroy_process_group()


def network():
    with init_empty_weights():
        return nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1d(7))


def by_load(model):
    load(model, materialize(network(), seed=0, device="cpu").state_dict())


@pytest.mark.parametrize("fill", [lambda model: materialize(model, seed=0), by_load])
@pytest.mark.parametrize("offload", [False, True])
def test_fsdp_finds_shards_and_buffers_where_it_needs_them(device, mesh, fill, offload):
    options = {"offload_policy": CPUOffloadPolicy(pin_memory=False)} if offload else {}
    model = fully_shard(network(), mesh=mesh, **options)
    fill(model)
    shard = model[0].weight.to_local()
    assert shard.device == (torch.device("cpu") if offload else device)
    assert model[1].running_var.device == device
    assert torch.equal(shard.cpu(), materialize(network(), seed=0, device="cpu")[0].weight[4:])


def test_tensor_parallel_shards_go_to_the_meshs_device(device, mesh):
    model = materialize(parallelize_module(network(), mesh, {"0": ColwiseParallel()}), seed=0)
    assert {each.device for each in model.state_dict().values()} == {device}
    whole = materialize(network(), seed=0, device="cpu")
    assert torch.equal(model[0].weight.to_local().cpu(), whole[0].weight[4:])


def test_collectives_work_in_a_block(device, mesh):
    with init_empty_weights():
        dist.barrier()
        count = torch.ones(2, device=device)
        dist.all_reduce(count)
        assert (count.device, count.cpu().tolist()) == (device, [1, 1])

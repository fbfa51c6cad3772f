"""The engine's own split of a whole model is the oracle. Each rank is played on a fake group."""

import copy
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

from hyperinit import HyperinitError, init_empty_weights, materialize


@contextmanager
def playing(rank, *shape):
    size = torch.Size(shape).numel()
    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    try:
        yield init_device_mesh("cpu", shape)
    finally:
        dist.destroy_process_group()


@init_empty_weights()
def layer(rows):
    return nn.Linear(3, rows, bias=False)


def test_a_sharded_model_is_copied_in_a_block():
    with playing(1, 2) as mesh:
        model = parallelize_module(layer(4), mesh, ColwiseParallel())
        with init_empty_weights(), torch.no_grad():
            twin = copy.deepcopy(model)
            twin.weight.mul_(2)
        ours, its = (materialize(each, seed=0).weight.to_local() for each in (model, twin))
    assert torch.equal(ours, materialize(layer(4), seed=0).weight[2:])
    assert torch.equal(its, 2 * ours)


def strided(factor):
    return _StridedShard(0, split_factor=factor)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="distribute_tensor needs a real group")
@pytest.mark.parametrize(
    "placements",
    [
        [Shard(0), strided(2)],
        [strided(3), strided(2)],
        [strided(4), strided(2), Shard(0)],
        [strided(2), Shard(0), Shard(0)],
        [Shard(0), strided(2), Shard(0)],
        [Shard(1), strided(3), Shard(0)],
    ],
    ids=str,
)
def test_strided_shards_have_the_engines_rows(placements):
    for rank in range(2 ** len(placements)):
        with playing(rank, *[2] * len(placements)) as mesh:
            for rows in (16, 14, 21):
                model, whole = layer(rows), materialize(layer(rows), seed=0).weight.detach()
                model.weight, expected = (
                    nn.Parameter(distribute_tensor(each, mesh, placements, src_data_rank=None))
                    for each in (model.weight, whole)
                )
                ours = materialize(model, seed=0).weight.to_local()
                assert torch.equal(ours.flatten(), expected.to_local().flatten()), (rank, rows)


def test_a_dtensor_of_a_weight_that_was_built_with_its_local_shape():
    with playing(1, 2) as mesh:
        model = layer(4)
        model.weight = nn.Parameter(DTensor.from_local(model.weight, mesh, [Shard(0)]))
        ours = materialize(model, seed=0).weight.to_local()
    assert torch.equal(ours, materialize(layer(8), seed=0).weight[4:])


def test_a_write_to_the_local_tensor_itself_is_refused():
    with playing(1, 2) as mesh:
        model = fully_shard(layer(8), mesh=mesh)
        with init_empty_weights():
            model.weight._local_tensor.zero_()  # It is what to_local() gives up to PyTorch 2.10.
        with pytest.raises(HyperinitError, match="local shard"):
            materialize(model, seed=0)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="FSDP2's forward pass needs an accelerator")
@pytest.mark.parametrize("empty_first", [False, True])
def test_a_kept_state_dict_follows_a_short_shard(empty_first):
    with playing(1, 2) as mesh:
        model = fully_shard(layer(7), mesh=mesh)
        materialize(model.to_empty(device="cpu") if empty_first else model, seed=0)
        kept = model.state_dict()["weight"].to_local()
        assert torch.equal(kept, materialize(layer(7), seed=0).weight[4:])
        model(torch.ones(3))
        model.reshard()
        model.weight.to_local().detach().fill_(5)
        assert kept.unique().tolist() == [5]

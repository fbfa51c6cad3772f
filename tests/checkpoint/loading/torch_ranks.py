"""One of test_ranks.py's four ranks. Checks are reported by name, so one launch serves all."""

import json
import os
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from hyperinit import HyperinitError, HyperinitWarning, ShardedTensorLoader, load, materialize
from tests.checkpoint.loading.torch_models import TOKENS, Language, assert_equal, deferred, trained


def mesh_of(**axes):
    return init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))


def fsdp(model, mesh=None):
    mesh = mesh or mesh_of(dp=4)
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh)
    return model


def hsdp(model):
    return fsdp(model, mesh_of(copies=2, dp=2))


def split_blocks(model, mesh):
    splits = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
    return parallelize_module(model, mesh, splits)


def tensor_parallel(model):
    """This also breaks the tie."""
    mesh = mesh_of(tp=4)
    splits = {
        "embed": RowwiseParallel(input_layouts=Replicate()),
        "head": ColwiseParallel(output_layouts=Replicate()),
    }
    return parallelize_module(split_blocks(model, mesh), mesh, splits)


def both(model):
    mesh = mesh_of(dp=2, tp=2)
    return fsdp(split_blocks(model, mesh["tp"]), mesh["dp"])


def gathered(model):
    tensors = model.state_dict().items()
    return {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in tensors}


def assert_is(model, expected):
    with torch.no_grad():
        torch.testing.assert_close(model(TOKENS), expected(TOKENS), rtol=1e-4, atol=1e-3)
    assert_equal(gathered(model), expected.state_dict())


def saving(folder):
    for layout in (fsdp, tensor_parallel, both):
        model = layout(trained())
        optimizer = torch.optim.Adam(model.parameters(), foreach=False)
        weights, state = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder / layout.__name__)


def any_layout_loads_any_other(folder):
    for layout in (fsdp, hsdp, tensor_parallel, both):
        for saved in ("one_name.pt", "fsdp", "tensor_parallel", "both"):
            model = layout(deferred(include_buffers=saved == "fsdp"))
            load(model, folder / saved, mmap=saved == "both")
            assert isinstance(model.blocks[0].up.weight, DTensor)
            assert_is(model, trained())


def each_rank_reads_its_own_rows(folder):
    model = fsdp(deferred())
    report = load(model, folder / "one_name.pt")
    local = [parameter.to_local() for parameter in model.parameters()]
    assert report.bytes_read == sum(each.nbytes for each in [*local, model.offset])
    assert len(model.embed.weight.to_local()) == [3, 3, 3, 1][dist.get_rank()]
    assert len(model.blocks[0].norm.bias.to_local()) == [2, 2, 2, 0][dist.get_rank()]


def a_real_model_computes_with_what_it_loaded(folder):
    for gradients in (False, True):
        model = fsdp(trained(seed=1))
        with torch.set_grad_enabled(gradients):
            output = model(TOKENS)
        if gradients:
            output.sum().backward()
        load(model, folder / "both")
        assert_is(model, trained())


def a_loaded_model_trains(folder):
    model, expected = fsdp(deferred()), trained()
    load(model, folder / "tensor_parallel")
    for each in (model, expected):
        each(TOKENS).mean().backward()
        torch.optim.SGD(each.parameters(), 0.01).step()
    torch.testing.assert_close(gathered(model), expected.state_dict())


def a_larger_vocabulary_overlaps(folder):
    model = fsdp(deferred(Language, 13))
    with pytest.raises(HyperinitError, match="same seed"):
        load(model, folder / "fsdp", mismatched="overlap")
    load(model, folder / "fsdp", mismatched="overlap", seed=5)
    rest = materialize(deferred(Language, 13), seed=5).embed.weight[10:]
    assert_equal(model.embed.weight.full_tensor(), torch.cat([trained().embed.weight, rest]))


def distributed_tensors_load_into_their_own_layout(folder):
    stored, model = fsdp(trained()).state_dict(), fsdp(deferred())
    load(model, stored)
    assert_is(model, trained())
    with pytest.raises(HyperinitError, match="is a distributed tensor"):
        load(deferred(), stored)


def numbered_shards_fill_the_local_part(folder):
    layer = fully_shard(nn.Linear(4, 6), mesh=mesh_of(dp=4))
    whole = torch.arange(24.0).reshape(6, 4)
    loader = ShardedTensorLoader(layer.weight, 2, 1)
    for shard_id, shard in enumerate(whole[2 * dist.get_rank() :][:2].split(2, dim=1)):
        loader.load_shard(shard_id, shard)
    assert_equal(layer.weight.full_tensor(), whole)


CHECKS = [
    saving,
    any_layout_loads_any_other,
    each_rank_reads_its_own_rows,
    a_real_model_computes_with_what_it_loaded,
    a_loaded_model_trains,
    a_larger_vocabulary_overlaps,
    distributed_tensors_load_into_their_own_layout,
    numbered_shards_fill_the_local_part,
]

if __name__ == "__main__":
    warnings.simplefilter("error", HyperinitWarning)
    rank, outcomes = int(os.environ["RANK"]), {}
    dist.init_process_group("gloo", os.environ["INIT_METHOD"], timedelta(minutes=2), 4, rank)
    for check in CHECKS:
        try:
            check(Path(sys.argv[1]))
            outcomes[check.__name__] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[check.__name__] = traceback.format_exc()
    dist.destroy_process_group()
    print("\nOUTCOMES", json.dumps(outcomes))

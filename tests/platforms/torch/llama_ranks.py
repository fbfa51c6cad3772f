"""One rank of test_distributed.py. Checks are reported by name, so one launch serves all."""

import json
import os
import traceback
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from transformers import LlamaConfig, LlamaForCausalLM

from hyperinit import HyperinitError, HyperinitWarning, init_empty_weights, materialize, spec_of

TOKENS = torch.arange(24).reshape(2, 12) * 7 % 50
FSDP_COMPUTES = torch.__version__ >= "2.9"  # On 2.6, its forward pass needs an accelerator.
SPLITS = {
    **dict.fromkeys(
        ["*.q_proj", "*.k_proj", "*.v_proj", "*.gate_proj", "*.up_proj"], ColwiseParallel()
    ),
    **dict.fromkeys(["*.o_proj", "*.down_proj"], RowwiseParallel()),
}


@init_empty_weights()
def llama():
    config = LlamaConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=40,
        num_hidden_layers=2,
        num_attention_heads=4,
        pad_token_id=37,
        tie_word_embeddings=True,
    )
    return LlamaForCausalLM(config)


def mesh_of(**axes):
    return init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes))


def shard(model, dp=None, tp=None):
    for layer in model.model.layers:
        if tp is not None:
            parallelize_module(layer, tp, SPLITS)
        if dp is not None:
            fully_shard(layer, mesh=dp)
    return model if dp is None else fully_shard(model, mesh=dp)


def assert_gathers_to(model, reference):
    assert any(isinstance(each, DTensor) for each in model.parameters())
    ours = {
        n: t.full_tensor() if isinstance(t, DTensor) else t for n, t in model.state_dict().items()
    }
    torch.testing.assert_close(ours, reference.state_dict(), rtol=0, atol=0)


def losses(model, steps):
    optimizer, curve = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False), []
    for _ in range(steps):
        loss = model(TOKENS, labels=TOKENS).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        curve.append(loss.item())
    return curve


def assert_like_one_process(steps=2, **meshes):
    model, reference = materialize(shard(llama(), **meshes), seed=0), materialize(llama(), seed=0)
    assert_gathers_to(model, reference)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    if "dp" in meshes and not FSDP_COMPUTES:
        return
    curve = losses(reference, steps)
    assert curve[-1] < curve[0]
    assert losses(model, steps) == pytest.approx(curve, rel=1e-4)


def fsdp():
    assert_like_one_process(20, dp=mesh_of(dp=dist.get_world_size()))


def hsdp():
    assert_like_one_process(dp=mesh_of(replicate=2, shard=2))


def tensor_parallel():
    assert_like_one_process(tp=mesh_of(dp=2, tp=2)["tp"])


def fsdp_over_tensor_parallel():
    mesh = mesh_of(dp=2, tp=2)
    assert_like_one_process(dp=mesh["dp"], tp=mesh["tp"])


def to_empty_first():
    mesh, reference = mesh_of(dp=3), materialize(llama(), seed=0)
    assert_gathers_to(materialize(shard(llama(), mesh).to_empty(device="cpu"), seed=0), reference)
    assert_gathers_to(materialize(shard(llama().to_empty(device="cpu"), mesh), seed=0), reference)


def cast_after_sharding():
    mesh, reference = mesh_of(dp=3), materialize(llama(), seed=0).bfloat16()
    assert_gathers_to(materialize(shard(llama(), mesh).bfloat16(), seed=0), reference)
    model = materialize(shard(llama(), mesh), seed=0, dtype=torch.bfloat16)
    assert_gathers_to(model, reference)
    if FSDP_COMPUTES:
        assert model(TOKENS).logits.dtype == torch.bfloat16


def writes_to_sharded_tensors():
    def write(model):
        weight = model.model.layers[0].mlp.up_proj.weight
        nn.init.trunc_normal_(weight, std=0.1)
        weight.data.mul_(2)[30].zero_()
        nn.init.kaiming_normal_(model.lm_head.weight)
        return model

    mesh, later = mesh_of(dp=2, tp=2), llama()
    shard(later, mesh["dp"], mesh["tp"])
    with init_empty_weights():
        reference, at_once = write(llama()), write(shard(llama(), mesh["dp"], mesh["tp"]))
        write(later)
    materialize(reference, seed=0)
    assert_gathers_to(materialize(later, seed=0), reference)
    assert_gathers_to(materialize(at_once, seed=0), reference)


def a_tie_after_the_block_that_the_engine_breaks():
    def build():
        with init_empty_weights():
            model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8))
        model[0].weight = model[1].weight
        return model

    model = parallelize_module(build(), mesh_of(tp=4), {"1": ColwiseParallel()})
    assert_gathers_to(materialize(model, seed=0), materialize(build(), seed=0))


def a_tie_after_sharding():
    def tied(shard):
        with init_empty_weights():
            model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8))
        shard(model)
        model[0].weight = model[1].weight
        return materialize(model, seed=0)

    mesh, reference = mesh_of(ranks=2), tied(lambda model: None)
    assert reference[0].weight.abs().max() <= 0.5  # as the linear layer draws it
    splits = {"0": RowwiseParallel(), "1": ColwiseParallel()}
    assert_gathers_to(tied(lambda model: parallelize_module(model, mesh, splits)), reference)
    assert_gathers_to(tied(lambda model: fully_shard(model, mesh=mesh)), reference)


def uneven_and_empty_shards():
    @init_empty_weights()
    def build():
        return nn.Sequential(nn.Embedding(10, 4, padding_idx=7), nn.Linear(4, 6))

    model = materialize(fully_shard(build(), mesh=mesh_of(dp=4)), seed=0)
    rank, reference = dist.get_rank(), materialize(build(), seed=0)
    assert len(model[0].weight.to_local()) == [3, 3, 3, 1][rank]
    assert len(model[1].weight.to_local()) == [2, 2, 2, 0][rank]
    assert_gathers_to(model, reference)
    if FSDP_COMPUTES:
        torch.testing.assert_close(model(torch.arange(10)), reference(torch.arange(10)))


def layouts_are_read():
    if torch.__version__ < "2.9":  # distribute_tensor cannot make strided shards yet.
        return
    whole, mesh = torch.arange(120.0).reshape(12, 10), mesh_of(a=2, b=2)
    for part, placements in [
        (mesh, [Shard(1), Shard(1)]),
        (mesh, [_StridedShard(0, split_factor=2), Shard(0)]),
        (mesh["a"], [_StridedShard(0, split_factor=3)]),
        (mesh["b"], [Shard(-1)]),
    ]:
        tensor = distribute_tensor(whole, part, placements, src_data_rank=None)
        boxes = spec_of(tensor).boxes(dist.get_rank())
        assert torch.equal(torch.cat([whole[box] for box in boxes]), tensor.to_local()), placements


def mistakes_are_refused():
    mesh = mesh_of(dp=3)
    with pytest.raises(HyperinitError, match="agree on a seed"):
        materialize(shard(llama(), mesh))
    model = shard(llama(), mesh)
    nn.init.zeros_(model.model.norm.weight)
    with init_empty_weights(), torch.no_grad():
        model.lm_head.weight.to_local().zero_()
    with pytest.raises(
        HyperinitError, match=r"(?s)embed_tokens.*local shard.*norm.*outside a block"
    ):
        materialize(model, seed=0)
    with init_empty_weights(), torch.no_grad():
        model = shard(llama(), mesh)
        model.lm_head.weight.to_local().zero_()
        with pytest.raises(HyperinitError, match="no parameter"):
            nn.ParameterList([distribute_tensor(torch.ones(3), mesh, [Shard(0)])])
    with pytest.raises(HyperinitError, match="local shard"):
        materialize(model, seed=0)
    model = llama()
    partial = DTensor.from_local(model.model.norm.weight.detach(), mesh, [Partial()])
    model.model.norm.weight = nn.Parameter(partial)
    with pytest.raises(HyperinitError, match="is Partial"):
        materialize(model, seed=0)


def data_parallel():
    model = llama()
    model.model.layers[1] = torch.compile(model.model.layers[1], backend="eager")
    unsynced = {"init_sync": False} if torch.__version__ >= "2.7" else {}
    wrapped = nn.parallel.DistributedDataParallel(materialize(model, seed=0), **unsynced)
    assert losses(wrapped, 3) == pytest.approx(losses(materialize(llama(), seed=0), 3), rel=1e-4)


def pipeline():
    @init_empty_weights()
    def build():
        model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)))
        model[3].weight = model[0].weight
        return model

    rank, batch = dist.get_rank(), torch.arange(32.0).reshape(4, 8)
    stage = nn.Sequential(*list(build())[2 * rank : 2 * rank + 2])
    materialize(stage, seed=0, rename={str(n): str(n + 2 * rank) for n in range(2)})
    whole = materialize(build(), seed=0)
    assert torch.equal(stage(batch), whole[2 * rank : 2 * rank + 2](batch))
    if torch.__version__.startswith("2.9."):  # Its schedules send int64 for float32: gloo aborts.
        return
    schedule = ScheduleGPipe(PipelineStage(stage, rank, 2, torch.device("cpu")), 2)
    with torch.no_grad():
        output = schedule.step(*([] if rank else [batch]))
    if rank:
        torch.testing.assert_close(output, whole(batch))


CHECKS = {
    2: [fsdp, data_parallel, pipeline, a_tie_after_sharding],
    3: [fsdp, to_empty_first, cast_after_sharding, mistakes_are_refused],
    4: [
        fsdp,
        hsdp,
        tensor_parallel,
        fsdp_over_tensor_parallel,
        writes_to_sharded_tensors,
        a_tie_after_the_block_that_the_engine_breaks,
        uneven_and_empty_shards,
        layouts_are_read,
    ],
}

if __name__ == "__main__":
    warnings.simplefilter("error", HyperinitWarning)
    size, outcomes = int(os.environ["WORLD_SIZE"]), {}
    dist.init_process_group(
        "gloo", os.environ["INIT_METHOD"], timedelta(minutes=2), size, int(os.environ["RANK"])
    )
    for check in CHECKS[size]:
        try:
            check()
            outcomes[check.__name__] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[check.__name__] = traceback.format_exc()
    dist.destroy_process_group()
    print("\nOUTCOMES", json.dumps(outcomes))

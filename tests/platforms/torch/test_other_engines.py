"""Megatron-Core and DeepSpeed, which the environment "extras" has."""

import os
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

import hyperinit
from hyperinit import HyperinitError, HyperinitWarning, init_empty_weights, load, materialize
from tests.platforms.torch.test_layouts import layer, playing
from tests.ranks import run_ranks


def test_megatron_layers_warn_without_a_plan_and_follow_one(monkeypatch):
    pytest.importorskip("megatron.core")
    from megatron.core import ModelParallelConfig
    from megatron.core.tensor_parallel import layers

    @init_empty_weights()
    def build(mesh, on_cpu):
        config = ModelParallelConfig(use_cpu_initialization=on_cpu)
        options = {"config": config, "init_method": nn.init.xavier_normal_, "bias": False}
        return layers.ColumnParallelLinear(4, 8, tp_group=mesh.get_group(), **options)

    # Its way for a GPU, on which each rank draws its own part, without the GPU.
    tracker = SimpleNamespace(fork=nullcontext)
    monkeypatch.setattr(layers, "get_cuda_rng_tracker", lambda: tracker)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")
    with init_empty_weights():
        whole = nn.Linear(4, 8, bias=False)
        nn.init.xavier_normal_(whole.weight)
    expected = materialize(whole, seed=0).weight[4:]
    with playing(1, 2) as mesh:
        assert torch.equal(materialize(build(mesh, True), seed=0).weight, expected)
        with pytest.warns(HyperinitWarning, match="same values on every rank"):
            materialize(build(mesh, False), seed=0)
        model = build(mesh, False)
        rules = {
            name: hyperinit.Shard(weight.partition_dim)
            for name, weight in model.named_parameters()
            if getattr(weight, "tensor_model_parallel", False)
        }
        plan = hyperinit.ShardPlan(hyperinit.Mesh(tp=2), rules, rank=1, local=True)
        assert torch.equal(materialize(model, seed=0, plan=plan).weight, expected)


def test_zero_3_is_refused_and_takes_a_filled_model():
    pytest.importorskip("deepspeed")
    run_ranks(__file__, 2, env_of=lambda rank: {"DS_ACCELERATOR": "cpu", "LOCAL_RANK": str(rank)})


def zero_3_on_this_rank():
    import deepspeed

    rank, method = int(os.environ["RANK"]), os.environ["INIT_METHOD"]
    torch.distributed.init_process_group("gloo", method, rank=rank, world_size=2)
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    expected, model = materialize(layer(7), seed=0), materialize(layer(7), seed=0)
    optimizer = torch.optim.Adam(model.parameters())
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    assert torch.equal(engine(torch.ones(1, 3)), expected(torch.ones(1, 3)))

    with deepspeed.zero.Init(config_dict_or_path=config):
        partitioned = nn.Linear(3, 7, bias=False)
    with pytest.raises(HyperinitError, match="partitioned by DeepSpeed"):
        load(partitioned, expected.state_dict())
    with pytest.raises(HyperinitError, match="DeepSpeed"):  # noqa: PT012
        with deepspeed.zero.Init(config_dict_or_path=config):
            both = layer(7)
        materialize(both, seed=0)


if __name__ == "__main__":
    # DeepSpeed would compile an operator for shared memory.
    with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):
        zero_3_on_this_rank()

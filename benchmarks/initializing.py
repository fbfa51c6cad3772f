"""Deferring and random initialisation on PyTorch. Our times include deferring."""

import importlib

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import hyperinit
from benchmarks.llamas import LARGE, SMALL
from benchmarks.measure import clock, note
from hyperinit import Mesh, Shard, ShardPlan
from hyperinit.core.random import kernel

TINY = {**SMALL, "vocab_size": 8, "hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 1}


def llama(sizes):
    return LlamaForCausalLM(LlamaConfig(**sizes))


def deferred(build, *args):
    with hyperinit.init_empty_weights():
        return build(*args)


def note_held(model):
    note(held=sum(weight.nbytes for weight in model.parameters()))


def warm_up():
    """Code that is imported on first use belongs outside the clock, for every contender."""
    hyperinit.materialize(deferred(llama, TINY), seed=0)
    with torch.device("meta"):
        llama(TINY).to_empty(device="cpu")


def ours(dtype, variant=None):
    kernel.variant = variant or kernel.variant
    warm_up()
    with clock():
        model = hyperinit.materialize(deferred(llama, SMALL), seed=0, dtype=dtype)
    note_held(model)


def pytorch(dtype):
    warm_up()
    with clock(), torch.no_grad():
        with torch.device("meta"):
            model = llama(SMALL).to(getattr(torch, dtype))
        for weight in model.to_empty(device="cpu").parameters():
            weight.normal_(0, 0.02)
    note_held(model)


def one_rank_of_70b(ranks):
    warm_up()
    plan = ShardPlan(Mesh(dp=ranks), {"*.weight": Shard(0)}, rank=ranks // 3)
    with clock():
        model = hyperinit.materialize(deferred(llama, LARGE), seed=0, dtype="bfloat16", plan=plan)
    note_held(model)


def defer_70b(library):
    block = importlib.import_module(library).init_empty_weights
    with block():
        llama(TINY)
    with clock(), block():
        llama(LARGE)


def one_shard(initializer, dim):
    """An eighth of a matrix of 2048 columns: by columns, that is 256 wide."""

    def build():
        weight = getattr(nn.init, initializer)(torch.empty(1 << 20, 2048))
        return nn.ParameterList([weight])

    warm_up()
    with clock():
        plan = ShardPlan(Mesh(tp=8), {"*": Shard(dim)}, rank=3)
        model = hyperinit.materialize(deferred(build), seed=0, plan=plan)
    note_held(model)


def linears(count, rows):
    return nn.Sequential(
        *(nn.Linear(1024 if rows > 8 else 8, rows, bias=False) for _ in range(count))
    )


def small_tensors(count):
    warm_up()
    with clock():
        model = hyperinit.materialize(deferred(linears, count, 8), seed=0)
    note_held(model)


def small_layers(library):
    def build(count):
        return nn.Sequential(*(nn.Linear(16, 16) for _ in range(count)))

    def by_hyperinit(count):
        return hyperinit.materialize(deferred(build, count), seed=0)

    def by_pytorch(count):
        with torch.device("meta"):
            model = build(count)
        for layer in model.to_empty(device="cpu"):
            layer.reset_parameters()
        return model

    run = by_hyperinit if library == "hyperinit" else by_pytorch
    run(2)
    with clock():
        model = run(10_000)
    note_held(model)


def on_a_mesh(ranks):
    """The model grows with the mesh, so that the rank's shard stays the same."""
    warm_up()
    with clock():
        plan = ShardPlan(Mesh(dp=ranks // 8, tp=8), {"*": [Shard(0), Shard(0)]}, rank=ranks - 1)
        model = hyperinit.materialize(deferred(linears, 1000, 128 * ranks), seed=0, plan=plan)
    note_held(model)

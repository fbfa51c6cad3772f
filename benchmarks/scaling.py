"""Jobs whose time must grow with their number of writes, rules or joins, and no faster."""

import gc

import numpy as np
import torch
from torch import nn

import hyperinit
from benchmarks.measure import clock
from hyperinit import Mesh, Shard, ShardPlan


def timed(prepare):
    """``prepare(count)`` returns the work. A small run comes first, since imports do not scale."""

    def job(count):
        prepare(2)()
        gc.freeze()  # A full collection would scan all of PyTorch, in the longer run only.
        work = prepare(count)
        with clock():
            work()

    return job


def written(rows, columns, write):
    def work():
        with hyperinit.init_empty_weights():
            layer = nn.Linear(columns, rows, bias=False)
            write(layer.weight.data)
        hyperinit.materialize(layer, seed=0)

    return work


@hyperinit.init_empty_weights()
def linears(count):
    return nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(count)))


@timed
def row_writes(count):
    def write(weight):
        row = torch.arange(8.0)
        for number in range(count):
            weight[2 * number] = row

    return written(2 * count, 8, write)


@timed
def row_products(count):
    return written(count, 8, lambda weight: [weight[number].mul_(2) for number in range(count)])


@timed
def averages(count):
    def write(weight):
        mixed = weight
        for _ in range(count):
            mixed = 0.5 * mixed + 0.5 * mixed.T
        weight.copy_(mixed)

    return written(64, 64, write)


@timed
def plan_rules(count):
    model, rules = linears(count), {f"{number}.weight": Shard(0) for number in range(count)}
    return lambda: hyperinit.materialize(model, seed=0, plan=ShardPlan(Mesh(tp=2), rules, rank=0))


@timed
def policy_rules(count):
    model, stored = linears(count + 1), {"0.weight": np.ones((8, 8), "float32")}
    missing = {f"{number + 1}.weight": "init" for number in range(count)}
    return lambda: hyperinit.load(model, stored, missing=missing, seed=0, saved_by="torch")


@timed
def joins(count):
    parts = [np.ones((2, 8), "float32")] * count

    def work():
        whole = hyperinit.concat(parts, 0)
        for number in range(count):
            np.asarray(whole[2 * number : 2 * number + 2])

    return work

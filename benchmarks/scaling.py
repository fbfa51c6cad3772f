"""Jobs whose time must grow with their number of writes, rules or joins, and no faster."""

import numpy as np
import torch
from torch import nn

import hyperinit
from benchmarks.initializing import deferred, linears, warm_up
from benchmarks.measure import clock
from hyperinit import Mesh, Shard, ShardPlan


def written(size, write):
    def build():
        layer = nn.Linear(size[1], size[0], bias=False)
        write(layer.weight.data)
        return layer

    warm_up()
    with clock():
        hyperinit.materialize(deferred(build), seed=0)


def row_writes(count):
    def write(weight):
        row = torch.arange(8.0)
        for number in range(count):
            weight[2 * number] = row

    written((2 * count, 8), write)


def row_products(count):
    written((count, 8), lambda weight: [weight[number].mul_(2) for number in range(count)])


def averages(count):
    def write(weight):
        mixed = weight
        for _ in range(count):
            mixed = 0.5 * mixed + 0.5 * mixed.T
        weight.copy_(mixed)

    written((64, 64), write)


def plan_rules(count):
    warm_up()
    model = deferred(linears, count, 8)
    with clock():
        rules = {f"{number}.weight": Shard(0) for number in range(count)}
        hyperinit.materialize(model, seed=0, plan=ShardPlan(Mesh(tp=2), rules, rank=0))


def policy_rules(count):
    warm_up()
    model = deferred(linears, count + 1, 8)
    with clock():
        missing = {f"{number + 1}.weight": "init" for number in range(count)}
        stored = {"0.weight": np.ones((8, 8), "float32")}
        hyperinit.load(model, stored, missing=missing, seed=0, saved_by="torch")


def joins(count):
    parts = [np.ones((2, 8), "float32")] * count
    hyperinit.concat(parts[:2], 0)
    with clock():
        whole = hyperinit.concat(parts, 0)
        for number in range(count):
            np.asarray(whole[2 * number : 2 * number + 2])

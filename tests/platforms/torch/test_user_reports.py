"""Faults that people have met with other tools. Those of loading are in tests/checkpoint."""

import pytest
import torch
from torch import nn

from hyperinit import Mesh, Shard, ShardPlan, init_empty_weights, materialize

deferring = init_empty_weights(backend="torch")


def shards(build, ranks, placement):
    plans = [ShardPlan(Mesh(tp=ranks), {"*weight": placement}, rank) for rank in range(ranks)]
    return [materialize(deferring(build)(), seed=0, plan=plan) for plan in plans]


def reference(build):
    return materialize(deferring(build)(), seed=0)


def test_tied_embeddings_stay_one_object():  # accelerate#3668
    with init_empty_weights(backend="torch"):
        model = nn.Sequential(nn.Embedding(6, 4), nn.Embedding(6, 4))
        model[1].weight = weight = model[0].weight
        assert model[1].weight is weight
    materialize(model, seed=0)
    assert model[0].weight is model[1].weight is weight


def test_attributes_subclasses_and_integer_parameters_survive():  # transformers#44291
    class Special(nn.Parameter):
        pass

    with init_empty_weights(backend="torch"):
        model = nn.Linear(2, 2)
        model.weight.tag = "x"
        model.bias = Special(torch.ones(2))
        model.steps = nn.Parameter(torch.arange(2), requires_grad=False)
    assert (model.weight.tag, type(model.bias), model.bias.is_meta) == ("x", Special, True)
    materialize(model, seed=0, dtype="float16")
    assert (model.weight.tag, type(model.bias), model.bias.tolist()) == ("x", Special, [1, 1])
    assert (model.steps.dtype, model.steps.requires_grad) == (torch.int64, False)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_weights_do_not_change_with_the_world_size(ranks, dim):  # pytorch#168058
    def build():
        return nn.Linear(10, 12, bias=False)

    joined = torch.cat([each.weight for each in shards(build, ranks, Shard(dim))], dim)
    assert torch.equal(joined, reference(build).weight)


def test_truncated_normal_shards_all_differ():  # torchtitan#3106
    def build():
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        for layer in model:
            nn.init.trunc_normal_(layer.weight, std=0.02)
        return model

    ranks = shards(build, 2, Shard(0))
    parts = torch.stack([rank[layer].weight for layer in range(2) for rank in ranks])
    assert len(parts.unique(dim=0)) == 4
    assert torch.equal(parts.view(2, 8, 8), torch.stack([each.weight for each in reference(build)]))


def test_only_the_padding_row_is_zero():  # Automodel#1675
    ranks = shards(lambda: nn.Embedding(10, 4, padding_idx=7), 2, Shard(0))
    assert [(~rank.weight.any(1)).nonzero().flatten().tolist() for rank in ranks] == [[], [2]]


def test_a_fused_weight_is_split_by_segment():  # ColossalAI#817
    def build():
        return nn.Linear(4, 12, bias=False)

    first = shards(build, 2, Shard(0, segments=(4, 4, 4)))[0]
    assert torch.equal(first.weight, reference(build).weight[[0, 1, 4, 5, 8, 9]])

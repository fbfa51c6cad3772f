"""One rank of test_distributed.py. It runs every check, and prints the name of each that passed."""

import copy
import os
import traceback
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.nn import initializer as init

import hyperinit
from tests.platforms.paddle.models import built, deferred, holding, values

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function


def line():
    return dist.ProcessMesh(list(range(dist.get_world_size())), ["tp"])


def network():
    return nn.Sequential(
        nn.Embedding(12, 8, padding_idx=7),
        nn.Linear(8, 16, init.KaimingUniform(), init.Normal()),
        nn.Tanh(),
        nn.Linear(16, 8, init.TruncatedNormal(std=0.3)),
    )


def parallelized(model, mesh, extra=()):
    for layer, name, dim in ((1, "weight", 1), (1, "bias", 0), (3, "weight", 0)):
        tensor = getattr(model[layer], name)
        setattr(model[layer], name, dist.shard_tensor(tensor, mesh, [*extra, dist.Shard(dim)]))
    return model


def split_by_rows(model):
    def split(name, layer, mesh):
        if "weight" in layer._parameters:
            layer.weight = dist.shard_tensor(layer.weight, mesh, [dist.Shard(0)])

    return dist.shard_layer(model, line(), split)


def gathered(tensor):
    """The whole tensor, as Paddle's engine joins it."""
    return values(dist.unshard_dtensor(tensor) if tensor.is_dist() else tensor)


def assert_joins_into(model, reference):
    for name, tensor in reference.state_dict().items():
        np.testing.assert_array_equal(gathered(model.state_dict()[name]), values(tensor), name)


def assert_holds_its_part(tensor, whole):
    (box,) = hyperinit.spec_of(tensor).boxes(dist.get_rank())
    np.testing.assert_array_equal(
        values(tensor._local_value() if tensor.is_dist() else tensor), whole[box]
    )


def assert_trains_like(model, reference):
    tokens = paddle.to_tensor([[1, 7, 3], [11, 0, 5]])
    for _ in range(2):
        losses = []
        for each in (model, reference):
            optimizer = paddle.optimizer.SGD(0.5, each.parameters())
            loss = each(tokens).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            losses.append(float(loss))
        np.testing.assert_allclose(*losses, rtol=1e-5)


@check
def sharded_in_the_block_and_trained():
    model = built(lambda: parallelized(network(), line()))
    assert model[1].weight._local_shape == [8, 16 // dist.get_world_size()]
    assert_joins_into(model, built(network))
    assert_trains_like(model, built(network))


@check
def sharded_after_the_block_on_two_axes_and_trained():
    mesh = dist.ProcessMesh(np.arange(dist.get_world_size()).reshape(-1, 2).tolist(), ["dp", "tp"])
    model = parallelized(deferred(network), mesh, [dist.Replicate()])
    assert_joins_into(hyperinit.materialize(model, seed=0), built(network))
    assert_trains_like(model, built(network))


@check
def shard_layer_then_copy_and_cast():
    model = copy.deepcopy(split_by_rows(deferred(network))).to(dtype="float64")
    assert model[3].bias.is_dist()
    assert_joins_into(hyperinit.materialize(model, seed=0), built(network, dtype="float64"))


@check
def lazy_guard_then_shard_layer():
    with paddle.LazyGuard():
        model = split_by_rows(network())
    assert_joins_into(hyperinit.materialize(model, seed=0), built(network))


@check
def layouts_are_read_as_paddle_cuts_them():
    world = dist.get_world_size()
    grid = dist.ProcessMesh(np.arange(world)[::-1].reshape(2, -1).tolist(), ["a", "b"])
    whole = values(built(lambda: nn.Embedding(24, 7)).weight)
    for mesh, placements in (
        (line(), [dist.Shard(1)]),
        (line(), [dist.Shard(0, split_factor=3)]),
        (grid, [dist.Shard(1), dist.Shard(0)]),
        (grid, [dist.Shard(0), dist.Shard(0)]),
        (grid, [dist.Shard(0, shard_order=1), dist.Shard(0, shard_order=0)]),
    ):
        layer = deferred(lambda: nn.Embedding(24, 7))
        layer.weight = dist.shard_tensor(layer.weight, mesh, placements)
        ours = hyperinit.materialize(layer, seed=0).weight
        theirs = dist.shard_tensor(whole, mesh, placements)
        assert hyperinit.spec_of(ours) == hyperinit.spec_of(theirs)
        np.testing.assert_array_equal(
            values(ours._local_value()), values(theirs._local_value()), str(placements)
        )


@check
def five_rows():
    layer = hyperinit.materialize(split_by_rows(deferred(lambda: nn.Embedding(5, 3))), seed=0)
    rows = {2: [3, 2], 4: [2, 2, 1, 0]}[dist.get_world_size()][dist.get_rank()]
    assert (layer.weight.shape, layer.weight._local_shape) == ([5, 3], [rows, 3])
    if rows:
        assert_holds_its_part(layer.weight, values(built(lambda: nn.Embedding(5, 3)).weight))


@check
def each_stage_fills_only_its_own_layers():
    def build():
        return nn.Sequential(*(nn.Linear(4, 4) for _ in range(dist.get_world_size())))

    model, rank = deferred(build), dist.get_rank()
    for stage, layer in enumerate(model):
        dist.shard_layer(layer, dist.ProcessMesh([stage], ["pp"]))
    hyperinit.materialize(model, seed=0)
    assert [each.weight._is_initialized() for each in model] == [
        n == rank for n in range(len(model))
    ]
    assert_holds_its_part(model[rank].weight, values(built(build)[rank].weight))


@check
def loaded_into_deferred_and_real_shards():
    first, second = built(network, seed=1), built(network, seed=2)
    model = split_by_rows(deferred(network))
    for saved in (first, second):
        hyperinit.load(model, saved.state_dict())
        assert_joins_into(model, saved)


@check
def loaded_from_a_distributed_checkpoint_of_another_layout():
    saved = built(lambda: parallelized(network(), line()), seed=1)
    dist.save_state_dict(saved.state_dict(), "checkpoint")  # The ranks share their folder.
    dist.barrier()
    rows, whole = split_by_rows(deferred(network)), deferred(network)
    read = [hyperinit.load(model, "checkpoint").bytes_read for model in (rows, whole)]
    assert read[0] < read[1]
    for model in (rows, whole):
        assert_joins_into(model, built(network, seed=1))


@check
def loaded_from_a_file_into_shard_tensor_parameters_and_trained():
    saved, path = built(network, seed=1), f"rank{dist.get_rank()}.pdparams"
    paddle.save(saved.state_dict(), path)
    model = parallelized(deferred(network), line())
    hyperinit.load(model, path)
    assert_joins_into(model, saved)
    assert_trains_like(model, saved)


@check
def summary_counts_the_bytes_that_each_rank_gets():
    model = parallelized(deferred(network), line())
    before = hyperinit.summary(model)
    parameters = hyperinit.materialize(model, seed=0).parameters()
    held = sum(
        values(each._local_value() if each.is_dist() else each).nbytes for each in parameters
    )
    for summary in (before, hyperinit.summary(model)):
        assert summary.bytes_per_rank == [held] * dist.get_world_size()
        assert "tp" in str(summary)


@check
def data_parallel_needs_the_weights_first():
    model = deferred(network)
    with pytest.raises(hyperinit.HyperinitError, match="is deferred"):
        paddle.DataParallel(model)
    assert_trains_like(paddle.DataParallel(hyperinit.materialize(model, seed=0)), built(network))


@check
def fleets_parallel_layers():
    """They cannot run: Paddle has their operators only for accelerators."""
    strategy = fleet.DistributedStrategy()
    world = dist.get_world_size()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": world, "pp_degree": 1}
    everyone, new_group = dist.get_group(), dist.new_group

    def reused(ranks, **options):
        return everyone if len(ranks) == world else new_group(ranks, **options)

    # Over gloo, connecting a second group fails now and then.
    with mock.patch.object(dist, "new_group", reused):
        fleet.init(is_collective=True, strategy=strategy)

    def parallel():
        return holding(
            embedding=meta_parallel.VocabParallelEmbedding(12, 8),
            up=meta_parallel.ColumnParallelLinear(8, 16, has_bias=True, gather_output=False),
            down=meta_parallel.RowParallelLinear(16, 8, input_is_parallel=True),
        )

    def whole():
        return holding(embedding=nn.Embedding(12, 8), up=nn.Linear(8, 16), down=nn.Linear(16, 8))

    reference = built(whole)
    with paddle.LazyGuard():
        lazy = hyperinit.materialize(parallel(), seed=0)
    loaded = deferred(parallel)
    hyperinit.load(loaded, reference.state_dict())
    for model in (lazy, loaded, built(parallel)):
        for name, dim in (("embedding", 0), ("up", 1), ("down", 0)):
            ours, full = getattr(model, name).weight, values(getattr(reference, name).weight)
            np.testing.assert_array_equal(values(ours), np.split(full, world, dim)[dist.get_rank()])
            assert hyperinit.spec_of(ours).shape == full.shape


@check
def nothing_listens_beyond_loopback():
    sockets = {os.readlink(each) for each in Path("/proc/self/fd").iterdir() if each.exists()}
    tables = [path for path in map(Path, ("/proc/net/tcp", "/proc/net/tcp6")) if path.exists()]
    rows = [row.split() for table in tables for row in table.read_text().splitlines()[1:]]
    listening = {
        row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets
    }
    assert listening == {"0100007F"} or (dist.get_rank() and not listening), listening


if __name__ == "__main__":
    dist.init_parallel_env()
    for name, function in CHECKS.items():
        try:
            function()
        except Exception:
            print(f"{name} failed:\n{traceback.format_exc()}", flush=True)
        else:
            print(f"{name} passed.", flush=True)
    dist.barrier()

"""One rank of test_distributed.py."""

import copy
import os
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet import meta_parallel
from paddle.distributed.fleet.layers.mpu import mp_ops
from paddle.nn import initializer as init

import hyperinit
from hyperinit.platforms.paddle import DistributedInputSpec
from hyperinit.plugins import choice
from tests.platforms.paddle.models import built, deferred, holding, values
from tests.ranks import report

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
def stage_3_shards_deferred_weights_as_it_does_real_ones():
    def stage_3(model):
        dist.shard_layer(model[1], line())  # The other layers are not distributed yet.
        optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
        dist.shard_optimizer(optimizer, dist.ShardingStage3("tp", line()))
        return model

    with mock.patch.dict(os.environ):  # It sets a variable that changes later operators.
        real = stage_3(built(network))
        models = [built(lambda: stage_3(network())), stage_3(deferred(network))]
    hyperinit.materialize(models[1], seed=0)
    for model in models:
        for ours, theirs in zip(model.parameters(), real.parameters(), strict=True):
            assert ours.placements == theirs.placements == [dist.Shard(0)]
            assert ours._local_value().tolist() == theirs._local_value().tolist()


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
def split_factor_on_rows_that_do_not_divide():
    for rows in (7, 15, 23, 30):
        whole, placements = built(partial(nn.Embedding, rows, 2)), [dist.Shard(0, split_factor=2)]
        layer = deferred(partial(nn.Embedding, rows, 2))
        layer.weight = dist.shard_tensor(layer.weight, line(), placements)
        ours = hyperinit.materialize(layer, seed=0).weight
        theirs = dist.shard_tensor(values(whole.weight), line(), placements)
        np.testing.assert_array_equal(values(ours._local_value()), values(theirs._local_value()))
        described = DistributedInputSpec.from_spec(hyperinit.spec_of(ours))
        assert str(described.placements) == str(placements)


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


@contextmanager
def fleet_with(kind):
    """All ranks on one of fleet's axes."""
    strategy, world = fleet.DistributedStrategy(), dist.get_world_size()
    strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 1, "pp_degree": 1, kind: world}
    everyone, new_group = dist.get_group(), dist.new_group

    def reused(ranks, **options):
        return everyone if len(ranks) == world else new_group(ranks, **options)

    kind_of_stage = meta_parallel.PipelineLayer
    links = kind_of_stage._construct_shared_comm  # Paddle 3.1 trips over its None for one stage.
    # Over gloo, connecting a second group fails now and then.
    with (
        mock.patch.object(dist, "new_group", reused),
        mock.patch.object(dist.ParallelEnv, "device_id", 0),  # A CPU build has none.
        mock.patch.object(kind_of_stage, "_construct_shared_comm", lambda self: links(self) or {}),
    ):
        fleet.init(is_collective=True, strategy=strategy)
        yield


def summed(tensor, **options):
    dist.all_reduce(tensor)
    return tensor


@check
@fleet_with("mp_degree")
def fleets_parallel_layers():
    world = dist.get_world_size()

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
        tokens = paddle.to_tensor([[1, 7, 11]])
        # Only accelerators have these two of fleet's collectives. The layers are its own.
        with mock.patch.multiple(mp_ops, _c_identity=lambda x, **_: x, _mp_allreduce=summed):
            ours, theirs = (m.down(m.up(m.embedding(tokens)).tanh()) for m in (model, reference))
        np.testing.assert_allclose(values(ours), values(theirs), atol=1e-6)


@check
@fleet_with("mp_degree")
def a_plan_splits_a_fused_column_layer_piece_by_piece():
    world = dist.get_world_size()
    plan = hyperinit.ShardPlan(hyperinit.Mesh(mp=world), {"weight": hyperinit.Shard(1, (4, 4))})
    build = partial(meta_parallel.ColumnParallelLinear, 4, 8, has_bias=False)
    whole, loaded = built(lambda: nn.Linear(4, 8, bias_attr=False)), deferred(build)
    hyperinit.load(loaded, whole.state_dict(), plan=plan)
    columns = np.arange(8).reshape(2, world, -1)[:, dist.get_rank()].ravel()
    for layer in (built(build, plan=plan), loaded):
        np.testing.assert_array_equal(values(layer.weight), values(whole.weight)[:, columns])


class Stem(nn.Layer):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(12, 8, weight_attr=init.Normal(std=0.5))

    @property
    def table(self):
        return self.tokens.weight

    def forward(self, ids):
        return self.tokens(ids)


class Head(nn.Layer):
    """The last stage's view of the embedding: another name, and another initialiser."""

    def __init__(self):
        super().__init__()
        self.table = self.create_parameter([12, 8], default_initializer=init.Uniform())


class Stack(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(8, 8), nn.Linear(8, 8))


def logits(layer, hidden):
    return hidden @ layer.table.T


def pipeline(stages, virtual=None):
    steps = [
        meta_parallel.SharedLayerDesc("embed", Stem, shared_weight_attr="table"),
        *(meta_parallel.LayerDesc(Stack) for _ in range(3)),
        paddle.tanh,
        meta_parallel.LayerDesc(nn.Linear, 8, 8),
        meta_parallel.LayerDesc(Stack),
        meta_parallel.SharedLayerDesc("embed", Head, logits, "table"),
    ]
    return meta_parallel.PipelineLayer(
        steps, stages, seg_method="layer:Stack", num_virtual_pipeline_stages=virtual
    )


def assert_computes_like(stage, whole):
    """Pass the activations from stage to stage, and compare the last one's."""
    hidden = paddle.to_tensor([[1, 7, 11]])
    expected, world = whole(hidden), dist.get_world_size()
    for chunk in range(virtual := stage.get_num_virtual_stages()):
        for rank in range(world):
            mine = rank == dist.get_rank()
            result = values(stage(hidden, chunk if virtual > 1 else None)) if mine else None
            dist.all_gather_object(results := [], result)
            hidden = paddle.to_tensor(results[rank])
    np.testing.assert_array_equal(values(hidden), values(expected))


@check
def fleets_pipeline_with_virtual_stages_and_a_shared_embedding():
    if dist.get_world_size() != 2:
        return
    with fleet_with("pp_degree"):
        whole, other = (built(lambda: pipeline(1), seed=seed) for seed in (0, 1))
        for virtual in (None, 2):
            build = partial(pipeline, 2, virtual)
            assert_computes_like(built(build), whole)
            for saved in (other, built(build, seed=1)):  # The whole model's names, and its own.
                stage = deferred(build)
                hyperinit.load(stage, saved.state_dict(), unexpected="ignore")
                assert_computes_like(stage, other)


@check
def a_stage_of_given_layers_keeps_the_owner_of_a_copy_and_fills_only_its_own():
    def build(stages):
        first = nn.Linear(4, 4)
        layers.extend([first, *(copy.deepcopy(first) for _ in range(dist.get_world_size() - 1))])
        return meta_parallel.PipelineLayer(layers[-dist.get_world_size() :], stages)

    layers, rank = [], dist.get_rank()
    with fleet_with("pp_degree"):
        stage, whole = (built(partial(build, n)) for n in (dist.get_world_size(), 1))
    assert stage.parameters()[0].tolist() == whole.parameters()[0].tolist()
    filled = [each.weight._is_initialized() for each in layers[: dist.get_world_size()]]
    assert np.flatnonzero(filled).tolist() == [rank]


@check
def collectives_in_a_block():
    with hyperinit.init_empty_weights(backend="paddle"):
        dist.barrier()
        dist.all_reduce(count := paddle.ones([1]))
        dist.all_gather_object(ranks := [], dist.get_rank())
        with pytest.raises(hyperinit.HyperinitError, match="so broadcast cannot use it"):
            dist.broadcast(nn.Linear(2, 2).weight, 0)
    assert (count.item(), ranks) == (dist.get_world_size(), list(range(dist.get_world_size())))
    messages = choice.named("paddle").adapter()._all_gather(b"x" * dist.get_rank())
    assert messages == [b"x" * rank for rank in ranks]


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
    report(CHECKS)
    dist.barrier()

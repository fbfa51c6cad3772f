import copy

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from paddle import nn

import hyperinit
from hyperinit import HyperinitError, Mesh, Partial, Replicate, Shard, TensorSpec
from hyperinit.platforms.paddle import DistributedInputSpec
from tests.platforms.paddle.models import deferred


def grid():
    return dist.ProcessMesh([[0, 1, 2], [3, 4, 5]], ["dp", "tp"])


def spec(*placements, shape=(12, 9), **options):
    return DistributedInputSpec(shape, mesh=grid(), placements=list(placements), **options)


def test_it_describes_this_ranks_part():
    mesh = grid()
    ours = DistributedInputSpec(
        [None, 10], "int64", "x", True, mesh, [dist.Shard(0), dist.Shard(-1)]
    )
    assert (ours.shape, ours.dtype, ours.name, ours.stop_gradient) == (
        (-1, 10),
        paddle.int64,
        "x",
        True,
    )
    assert (ours.dims_mapping, ours.local_shape) == ([0, 1], [-1, 4])
    assert ours.placements == [dist.Shard(0), dist.Shard(1)]
    assert ours.mesh == mesh
    assert ours.mesh is not mesh
    assert "Mesh(dp=2, tp=3), placements=[Shard(dim=0), Shard(dim=1)]" in repr(ours)
    assert spec(dist.Shard(0), local_shape=[5, 9]).local_shape == [5, 9]


def test_it_keeps_partial_and_twice_split_dimensions():
    assert spec(dist.Partial(), dist.Shard(1)).to_spec().placements == (Partial(), Shard(1))
    assert spec(dist.Shard(0), dist.Shard(0)).local_shape == [2, 9]


def test_equality_and_hash_include_the_sharding():
    def variants():
        return [
            spec(),
            spec(dist.Shard(0)),
            spec(dist.Replicate(), dist.Shard(0)),
            spec(dist.Shard(0), dist.Shard(0)),
            spec(dist.Partial()),
            spec(dist.Partial(dist.ReduceType.kRedMax)),
            DistributedInputSpec([12, 9]),
            DistributedInputSpec(
                [12, 9], mesh=dist.ProcessMesh([[5, 4, 3], [2, 1, 0]], ["dp", "tp"])
            ),
        ]

    for index, each in enumerate(variants()):
        assert [each == other for other in variants()] == [n == index for n in range(8)]
        assert (copy.deepcopy(each), hash(each)) == (each, hash(variants()[index]))
    assert len(set(map(hash, variants()))) == 8
    assert spec(dist.Shard(0)) == spec(Shard(0), Replicate()) != spec(Shard(0), name="other")


@pytest.mark.parametrize(
    "ours",
    [
        TensorSpec((4, 6), "float16"),
        TensorSpec((4, 6), "bfloat16", Mesh(dp=2, tp=3), [Partial(), Shard(1)], "x"),
        TensorSpec((12, 6), "int64", Mesh(dp=2, tp=3), [Shard(0), Shard(0)]),
        TensorSpec((12, 6), "bool", Mesh(dp=2, tp=3), [Shard(0), Shard(0)], split_order=(1, 0)),
        TensorSpec((12, 6), "float32", Mesh.from_ranks([3, 1], ["tp"]), Shard(0, (4, 4, 4))),
    ],
    ids=repr,
)
def test_a_tensor_spec_comes_back_as_it_was(ours):
    assert DistributedInputSpec.from_spec(ours).to_spec() == ours


def test_it_is_read_from_a_distributed_tensor():
    tensor = dist.shard_tensor(
        paddle.ones([4, 6]), dist.ProcessMesh([0, 1], ["x"]), [dist.Shard(1)]
    )
    ours = DistributedInputSpec.from_dtensor(tensor, "x")
    assert (ours.name, ours.local_shape, ours.stop_gradient) == ("x", [4, 3], True)
    assert DistributedInputSpec.from_dtensor(tensor).to_spec() == hyperinit.spec_of(tensor)
    assert DistributedInputSpec.from_dtensor(tensor, shape=[None, 6]).local_shape == [-1, 3]


def test_the_sharding_follows_batch_and_unbatch():
    ours = spec(dist.Shard(1)).batch(5)
    assert (ours.dims_mapping, ours.local_shape) == ([-1, -1, 0], [5, 12, 5])
    assert ours.unbatch() == spec(dist.Shard(1))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: spec(dist.Shard(2)),
        lambda: spec(dist.Shard(0), dist.Shard(1), dist.Partial()),
        lambda: spec("rows"),
        lambda: spec(shape=3),
        lambda: spec(local_shape=[1]),
        lambda: spec(dtype="real"),
        lambda: spec(Shard(0, (4, 8))),
        lambda: spec(shape=[-1, 2]).to_spec(),
        lambda: DistributedInputSpec([2], placements=[dist.Shard(0)]),
        lambda: DistributedInputSpec([2], mesh=[0, 1]),
        lambda: DistributedInputSpec.from_dtensor(paddle.ones([2])),
        lambda: DistributedInputSpec.from_spec([2]),
    ],
)
def test_bad_input_is_refused(misuse):
    with pytest.raises(HyperinitError):
        misuse()


def test_to_static_trains_a_materialised_model_with_it():
    mesh = dist.ProcessMesh([0], ["x"])
    model = deferred(lambda: dist.shard_layer(nn.Linear(4, 2), mesh))
    hyperinit.materialize(model, seed=0)
    inputs, labels = paddle.linspace(-1, 1, 32).reshape([8, 4]), paddle.ones([8, 2])
    expected = float(np.mean((inputs.numpy() @ model.weight.numpy() - 1) ** 2))
    loader = paddle.io.DataLoader(paddle.io.TensorDataset([inputs, labels]), batch_size=8)
    specs = [
        [DistributedInputSpec(tensor.shape, name=name, mesh=mesh, placements=[dist.Shard(0)])]
        for name, tensor in (("input0", inputs), ("label0", labels))
    ]
    optimizer = paddle.optimizer.SGD(0.1, model.parameters())
    loader = dist.shard_dataloader(loader, mesh)
    static = dist.to_static(model, loader, nn.MSELoss(), optimizer, input_spec=specs)
    static.train()
    try:
        losses = [float(static(*batch)) for _ in range(3) for batch in loader()]
    finally:
        paddle.disable_static()
    assert losses[0] == pytest.approx(expected)
    assert losses[0] > losses[1] > losses[2]

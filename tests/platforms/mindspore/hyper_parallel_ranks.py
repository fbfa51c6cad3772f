"""One rank of test_hyper_parallel.py. The oracle is the engine's own split of a whole model."""

import numpy as np
from mindspore import Parameter, Tensor, communication, mint, nn
from mindspore.common.initializer import initializer
from mindspore.nn.utils import no_init_parameters

import hyperinit
from hyperinit.platforms.mindspore import init_parameters
from tests.platforms.mindspore.models import assert_same, deferred, weights


class Network(nn.Cell):
    def __init__(self, recorded=True):
        super().__init__()
        self.up = nn.Dense(8, 16, weight_init="he_normal")
        self.down = Parameter(initializer("he_uniform", (16, 8)))
        self.table = nn.Embedding(16, 8, padding_idx=9 if recorded else None)
        self.head = nn.Dense(8, 16, has_bias=False)
        if recorded:
            self.head.weight = self.table.embedding_table
            self.turn = Parameter(initializer("orthogonal", (8, 8)))
            self.ramp = Parameter(Tensor(np.arange(64, dtype=np.float32).reshape(8, 8)))

    def construct(self, inputs):
        return mint.matmul(inputs, self.down)


def engines():
    """The engine's ways to shard a model, and one to make an input."""
    import hyper_parallel as hp
    from hyper_parallel.core.dtensor import distribute_tensor
    from hyper_parallel.core.placement_types import Replicate, Shard
    from hyper_parallel.core.shard.sharding_plan import ShardingPlan

    # It is written for Ascend. The CPU build has no subgroups, and no kernel for clone.
    platform = type(hp.get_platform())
    platform.DTensorBase.__new__.__defaults__ = (None, None, "CPU")
    platform._create_group = lambda *_: communication.GlobalComm.WORLD_COMM_GROUP
    Tensor.clone = lambda tensor: tensor * 1
    mesh = hp.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"), init_backend=False)

    def shard_module(model):
        plan = {
            name: (Replicate(), Shard(1 if name in ("down", "ramp") else 0))
            for name in model.state_dict()
        }
        return hp.shard_module(model, mesh, ShardingPlan(plan=plan))

    def distribute(model):
        model.down = Parameter(distribute_tensor(model.down, mesh, [Shard(0), Shard(1)]))
        return model

    ways = [
        shard_module,
        lambda model: hp.hsdp(model, threshold=0),
        lambda model: hp.hsdp(model, shard_size=2, threshold=0),
        lambda model: hp.hsdp(shard_module(model), threshold=0),
        distribute,
    ]
    return ways, lambda array: hp.DTensor.from_local(Tensor(array), mesh, [Replicate()] * 2)


def shards(model, sign=1):
    return {
        f"{prefix}.{leaf}": sign * parameter.asnumpy()
        for prefix, cell in model.cells_and_names()
        for leaf, parameter in cell._params.items()
    }


def whole(recorded=True):
    return init_parameters(deferred(Network, recorded), seed=3)


def check(shard):
    stored, expected = weights(whole()), shards(shard(whole()))
    assert_same(shards(init_parameters(shard(deferred(Network)), seed=3)), expected)
    assert_same(shards(init_parameters(deferred(lambda: shard(Network())), seed=3)), expected)

    model = shard(deferred(Network))
    hyperinit.load(model, stored)
    assert_same(shards(model), expected)
    hyperinit.load(model, {name: -values for name, values in stored.items()})
    assert_same(shards(model, sign=-1), expected)
    hyperinit.verify(model)

    model = shard(init_parameters(deferred(Network), seed=4))
    hyperinit.load(model, stored)
    assert_same(shards(model), expected)

    model = deferred(Network)
    hyperinit.load(model, stored, defer=True)
    assert_same(shards(hyperinit.materialize(shard(model))), expected)


def main():
    communication.init()
    ways, replicated = engines()
    for shard in ways:
        check(shard)
    for shard in ways[:4]:
        with no_init_parameters():
            model = Network(recorded=False)
        assert_same(shards(init_parameters(shard(model), seed=3)), shards(shard(whole(False))))

    inputs = np.ones((2, 16), np.float32)
    outputs = init_parameters(ways[0](deferred(Network, False)), seed=3)(replicated(inputs))
    expected = np.hsplit(whole(False)(Tensor(inputs)).asnumpy(), 2)[communication.get_rank() % 2]
    np.testing.assert_allclose(outputs.to_local().asnumpy(), expected, atol=1e-6)


if __name__ == "__main__":
    main()

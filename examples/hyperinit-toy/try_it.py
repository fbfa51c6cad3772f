import tempfile

import numpy as np
import toynet

import hyperinit
from hyperinit import Mesh, Shard, ShardPlan

build = hyperinit.init_empty_weights()(toynet.Stack)
plan = ShardPlan(Mesh(tp=4), {"layers.*": Shard(0)}, rank=1)

whole = hyperinit.materialize(build(8, 2), seed=0)
part = hyperinit.materialize(build(8, 2), seed=0, plan=plan)
np.testing.assert_array_equal(part.layers[1].values, whole.layers[1].values[2:4])

with tempfile.TemporaryDirectory() as folder:
    np.save(f"{folder}/layers.npy", [layer.values for layer in whole.layers])
    print(hyperinit.load(loaded := build(8, 2), f"{folder}/layers.npy", plan=plan))
np.testing.assert_array_equal(loaded.layers[1].values, part.layers[1].values)

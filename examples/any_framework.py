"""One function builds, materialises and runs a model in every framework, with equal bits.

Run it with the frameworks to try, or without arguments for all that are installed:

    python examples/any_framework.py torch paddle
"""

import hashlib
import importlib.util
import sys

import numpy as np

import hyperinit


def initialize_and_run(build, as_tensor):
    """Nothing here knows the framework."""
    with hyperinit.init_empty_weights():
        model = build()
    hyperinit.materialize(model, seed=0)
    return model(as_tensor([0, 3, 999])).tolist()


# Each model has a 1000 x 16 `weight` drawn from normal(0, 0.02), and looks up its rows.


def in_mindspore():
    import mindspore
    from mindspore.common.initializer import Normal, initializer

    class Table(mindspore.nn.Cell):
        def __init__(self):
            super().__init__()
            self.weight = mindspore.Parameter(initializer(Normal(sigma=0.02), (1000, 16)))

        def construct(self, rows):
            return mindspore.ops.gather(self.weight, rows, 0)

    return Table, mindspore.Tensor


def in_paddle():
    import paddle

    def build():
        return paddle.nn.Embedding(1000, 16, weight_attr=paddle.nn.initializer.Normal(std=0.02))

    return build, paddle.to_tensor


def in_torch():
    import torch

    def build():
        table = torch.nn.Embedding(1000, 16)
        torch.nn.init.normal_(table.weight, std=0.02)
        return table

    return build, torch.tensor


# MindSpore comes first, because it cannot be imported after Paddle.
FRAMEWORKS = {"mindspore": in_mindspore, "paddle": in_paddle, "torch": in_torch}


def main(names):
    for name, define in FRAMEWORKS.items():
        if name in names if names else importlib.util.find_spec(name):
            rows = np.array(initialize_and_run(*define()), np.float32)
            print(f"{name:10} {hashlib.sha256(rows).hexdigest()[:16]}  {rows[0, :3]}")


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(FRAMEWORKS):
        sys.exit(f"Unknown frameworks {sorted(unknown)}. The choices are {list(FRAMEWORKS)}.")
    main(sys.argv[1:])

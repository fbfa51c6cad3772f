"""One process of test_ranks.py. It saves what it saw into the folder that it is given."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import mindspore
import numpy as np
from mindspore import Layout, Tensor, communication, nn, ops

import hyperinit
from hyperinit.platforms.mindspore import init_parameters
from hyperinit.plugins import choice

INPUTS = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)


class Network(nn.Cell):
    def __init__(self):
        super().__init__()
        self.up = nn.Dense(4, 8, weight_init="he_normal")
        self.down = nn.Dense(8, 2, weight_init="xavier_uniform", has_bias=False)
        self.table = nn.Embedding(10, 4, padding_idx=7)

    def construct(self, inputs):
        return self.down(ops.tanh(self.up(inputs)))


def train(model, add_up=lambda outputs: outputs):
    """One step on half the squared outputs, whose gradient is the outputs."""
    parameters = [model.up.weight, model.up.bias, model.down.weight]
    outputs = add_up(model(Tensor(INPUTS)))
    gradients = ops.GradOperation(get_by_list=True, sens_param=True)(
        model, mindspore.ParameterTuple(parameters)
    )(Tensor(INPUTS), outputs)
    nn.SGD(parameters, 0.1)(gradients)


def listening_addresses(pid):
    """Those of a process, as the kernel writes them."""
    sockets = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            sockets.add(os.readlink(descriptor))
    tables = [path for path in map(Path, ("/proc/net/tcp", "/proc/net/tcp6")) if path.exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return [r[1].partition(":")[0] for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in sockets]


def main(folder):
    with suppress(SystemError):
        ops.mul(Tensor([1.0]), 2)
    if os.environ["MS_ROLE"] == "MS_SCHED":
        (folder / "scheduler").write_text(str(os.getpid()))  # It never returns from init.
    communication.init()
    layout, saved = Layout((2,), ("tp",)), {}

    def save(label, model):
        for name, parameter in model.parameters_and_names():
            saved[f"{label} {name}"] = parameter.asnumpy().copy()

    with hyperinit.init_empty_weights():
        model, planned, sharded, replicas = (Network() for _ in range(4))
    model.up.weight.layout = model.table.embedding_table.layout = layout("tp", "None")
    model.up.bias.layout, model.down.weight.layout = layout("tp"), layout("None", "tp")
    save("start", init_parameters(model, seed=3))
    train(model, ops.AllReduce())
    save("trained", model)

    hyperinit.verify(model)
    try:
        hyperinit.verify(hyperinit.materialize(replicas, seed=communication.get_rank()))
    except hyperinit.HyperinitError as error:
        saved["verdict"] = str(error)

    plan = hyperinit.ShardPlan(hyperinit.Mesh(tp=2), {"up.weight": hyperinit.Shard(0)})
    save("planned", hyperinit.materialize(planned, seed=3, plan=plan))

    sharded.shard(
        ((1, 1),), parameter_plan={"up.weight": layout("tp", "None"), "down.weight": (1, 2)}
    )
    save("sharded", hyperinit.materialize(sharded, seed=3))
    message = bytes(range(256)) * communication.get_rank()
    saved["gathered"] = [
        each.hex() for each in choice.named("mindspore").adapter()._all_gather(message)
    ]
    saved["own addresses"] = listening_addresses(os.getpid())
    saved["scheduler's addresses"] = listening_addresses((folder / "scheduler").read_text())
    np.savez(folder / f"rank{communication.get_rank()}", **saved)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""One real rank of `test_sharing_ranks`, on the framework that the first argument names."""

import os
import sys
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

import hyperinit
from hyperinit import HyperinitError, Mesh, Shard, ShardPlan, load
from hyperinit.plugins import choice
from tests.ranks import report

ROWS, COLUMNS = 3000, 1024


def started(framework):
    """Join the process group, and return the class of an embedding table."""
    if framework == "torch":
        import torch

        rank, size = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE"))
        method = os.environ["INIT_METHOD"]
        torch.distributed.init_process_group("gloo", method, timedelta(minutes=2), size, rank)
        return torch.nn.Embedding
    if framework == "paddle":
        import paddle

        paddle.distributed.init_parallel_env()
        return paddle.nn.Embedding
    import mindspore

    with suppress(SystemError):  # With NumPy 2, a process's first operation raises.
        mindspore.ops.mul(mindspore.Tensor([1.0]), 2)
    if os.environ["MS_ROLE"] == "MS_WORKER":
        os.environ["MS_NODE_TIMEOUT"] = "15"  # Only then does it give up on a rank that has died.
    mindspore.communication.init()
    return mindspore.nn.Embedding


def table():
    """Any bits at all, NaNs among them."""
    return np.random.default_rng(0).integers(0, 1 << 32, (ROWS, COLUMNS), np.uint32).view("f4")


def main(framework, folder):
    layer = hyperinit.init_empty_weights()(started(framework))
    backend, size = choice.named(framework).adapter(), int(sys.argv[3])
    rank, file = backend.rank(), folder / "table.safetensors"

    def loaded(expected, checkpoint=file, **options):
        model = layer(ROWS, COLUMNS)
        read = load(model, checkpoint, saved_by="torch", share=True, **options).bytes_read
        [info] = backend.describe(model)
        assert backend.read(info.tensor).tobytes() == expected.tobytes()
        return read

    def columns():
        plan = ShardPlan(Mesh(tp=size), {"*": Shard(1)})
        return loaded(np.split(table(), size, 1)[rank], plan=plan)

    def failure():
        with pytest.raises(HyperinitError) as caught:
            loaded(table(), folder / "absent.safetensors" if rank == 1 else file)
        return type(caught.value).__name__, str(caught.value)

    def hsdp_from_a_distributed_checkpoint():
        import torch.distributed.checkpoint as dcp
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        saved = hyperinit.materialize(fully_shard(layer(ROWS, COLUMNS)), seed=0)
        dcp.save(saved.state_dict(), checkpoint_id=folder / "dcp")
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards"))
        model = fully_shard(layer(ROWS, COLUMNS), mesh=mesh)
        read = load(model, folder / "dcp", share=True).bytes_read
        assert model.weight.full_tensor().equal(saved.weight.full_tensor())
        return read

    def other_checkpoints():
        if rank == 1:
            return loaded(table()[::-1], folder / "reversed.safetensors")
        return loaded(table())

    def death():
        """Rank 1 ends after one broadcast, with no more goodbye than a killed process has."""
        broadcast, model = type(backend)._broadcast, layer(ROWS, COLUMNS)

        def last(*arguments):
            broadcast(*arguments)
            os._exit(0)

        if rank == 1:
            type(backend)._broadcast = last
        with pytest.raises(HyperinitError, match="lost touch with the others"):
            load(model, file, saved_by="torch", share=True)
        return all(info.recipe is not None for info in backend.describe(model))

    checks = {"replicas": lambda: loaded(table()), "columns": columns, "failure": failure}
    checks["other checkpoints"] = other_checkpoints
    if framework == "torch":
        checks["hsdp"] = hsdp_from_a_distributed_checkpoint
    report(checks | {"death": death})
    os._exit(0)  # The others notice at once, and nothing waits for the rank that died.


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

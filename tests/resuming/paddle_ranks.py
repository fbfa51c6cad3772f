"""A Paddle run that can stop and go on. As a script, it is one rank of test_paddle.py."""

import sys
from functools import partial

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

import hyperinit
from tests.ranks import report

INPUTS = np.sin(np.arange(24, dtype="float32")).reshape(6, 4)


def network():
    # Paddle names an optimizer's state after counters, which start afresh only in a new process.
    with paddle.utils.unique_name.guard(), hyperinit.init_empty_weights(backend="paddle"):
        return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))


def sharded(model):
    mesh = dist.ProcessMesh(list(range(dist.get_world_size())), ["tp"])
    for layer, name, dim in ((0, "weight", 1), (0, "bias", 0), (2, "weight", 0), (2, "bias", None)):
        placement = dist.Replicate() if dim is None else dist.Shard(dim)
        setattr(
            model[layer], name, dist.shard_tensor(getattr(model[layer], name), mesh, [placement])
        )
    return model


def start(model, kind=paddle.optimizer.AdamW, **options):
    scheduler = paddle.optimizer.lr.StepDecay(0.1, 2, 0.5)
    optimizer = kind(scheduler, parameters=model.parameters(), **options)
    if model[0].weight.is_dist():
        optimizer = dist.shard_optimizer(optimizer)
    return {"model": model, "optimizer": optimizer}, scheduler


def train(state, scheduler, steps=3):
    inputs, losses = paddle.to_tensor(INPUTS), []
    for _ in range(steps):
        loss = (state["model"](inputs) - inputs).square().mean()
        loss.backward()
        with paddle.utils.unique_name.guard():
            state["optimizer"].step()
        state["optimizer"].clear_grad()
        scheduler.step()
        losses.append(float(loss))
    return losses


def save(folder):
    state, scheduler = start(hyperinit.materialize(sharded(network()), seed=0))
    train(state, scheduler)
    tensors = {key: each.state_dict() for key, each in state.items()}
    # The distributed writer takes only tensors.
    schedule = tensors["optimizer"].pop("LR_Scheduler")
    dist.save_state_dict(tensors, f"{folder}/tensors")
    if dist.get_rank() == 0:
        paddle.save(schedule, f"{folder}/schedule.pdopt")
    return train(state, scheduler)


def resume(folder, shard=sharded):
    state, scheduler = start(shard(network()))
    hyperinit.load(state, f"{folder}/tensors", missing={"*.LR_Scheduler.*": "skip"})
    hyperinit.load(scheduler, f"{folder}/schedule.pdopt")
    hyperinit.verify(state["model"])
    moment = state["optimizer"].state_dict()[f"{state['model'][0].weight.name}_moment1_0"]
    spec = hyperinit.spec_of(moment)
    return {"losses": train(state, scheduler), "moment": spec.local_shape(dist.get_rank())}


def verdict():
    try:
        return hyperinit.verify(hyperinit.materialize(network(), seed=dist.get_rank() // 2))
    except hyperinit.HyperinitError as error:
        return str(error)


if __name__ == "__main__":
    dist.init_parallel_env()
    run = save if dist.get_world_size() == 2 else resume
    report({"run": partial(run, sys.argv[1]), "verdict": verdict})
    dist.barrier()

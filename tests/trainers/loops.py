"""Checks with loops of the user's own, for real ranks."""

import contextlib
import io
import re
import runpy
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.optim.swa_utils import get_ema_multi_avg_fn

import hyperinit
from tests.ranks import ROOT
from tests.trainers import task

HALFWAY = task.STEPS // 2


def training_state(shard=task.fsdp):
    model, average = shard(task.deferred()), shard(task.deferred())
    optimizer = task.optimizer_of(model)
    scheduler = task.scheduler_of(optimizer)
    return {"model": model, "ema": average, "optim": optimizer, "lr": scheduler, "step": 0}


def filled(state):
    for key in ("model", "ema"):
        hyperinit.materialize(state[key], seed=task.SEED)
    return state


def go_on(state, until=task.STEPS):
    losses, blend = [], get_ema_multi_avg_fn(0.5)
    while (step := state["step"]) < until:
        losses += task.train(state["model"], state["optim"], state["lr"], [step])
        blend(list(state["ema"].parameters()), list(state["model"].parameters()), None)
        state["step"] += 1
    with torch.no_grad():
        tokens = task.batch(0)
        average = task.mean(state["ema"](tokens, labels=tokens).loss)
    for module in state["ema"].modules():
        getattr(module, "reshard", lambda: None)()
    return {"losses": losses, "average": average}


def saved_form(state):
    weights, moments = get_state_dict(state["model"], state["optim"])
    tensors = {"model": weights, "optim": moments, "ema": state["ema"].state_dict()}
    return {**state, **tensors, "lr": state["lr"].state_dict()}


def train_and_save(path):
    state = filled(training_state())
    go_on(state, HALFWAY)
    dcp.save(saved_form(state), checkpoint_id=path)
    return go_on(state)


def resume(path, shard=task.fsdp):
    state = training_state(shard)
    report = hyperinit.load(state, path)
    assert (report.missing, report.unexpected, state["step"]) == ([], [], HALFWAY)
    return {**go_on(state), "bytes_read": report.bytes_read}


def resume_into_dictionaries(path):
    """As a script for ``dcp.load`` does, with only that call replaced."""
    state = filled(training_state())
    plain = saved_form(state)
    hyperinit.load(plain, path)
    set_state_dict(
        state["model"],
        state["optim"],
        model_state_dict=plain["model"],
        optim_state_dict=plain["optim"],
    )
    state["lr"].load_state_dict(plain["lr"])
    return go_on({**state, "step": plain["step"]})


def a_misfit_changes_nothing(path):
    state = filled(training_state())
    state["ema"].model.norm.weight = torch.nn.Parameter(torch.ones(3))
    before = task.state_of(state["model"])
    with pytest.raises(ValueError, match=r"In 'ema': 'model.norm.weight' has shape \(3,\)"):
        hyperinit.load(state, path)
    assert task.state_of(state["model"]) == before
    assert (state["step"], state["lr"].last_epoch, state["optim"].state) == (0, 0, {})
    assert state["optim"].param_groups[0]["lr"] == task.RATE


def meta_then_to_empty():
    """torchtitan's order. The block and `materialize` replace its meta device and init_weights."""
    model = task.fsdp(task.deferred()).to_empty(device="cpu")
    return task.plain_run(hyperinit.materialize(model, seed=task.SEED))


def hsdp_with_a_seed_for_each_rank():
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    hyperinit.verify(hyperinit.materialize(task.fsdp(task.deferred(), mesh), seed=42))
    model = hyperinit.materialize(task.fsdp(task.deferred(), mesh), seed=42 + dist.get_rank())
    with pytest.raises(hyperinit.HyperinitError) as caught:
        hyperinit.verify(model)
    return str(caught.value)


def lifecycle(folder, until):
    """Runs the example as a script, in this process group, and returns its printed losses."""
    with (
        mock.patch.multiple(
            dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT
        ),
        mock.patch.object(sys, "argv", ["", str(folder), "--until", str(until)]),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        runpy.run_path(str(ROOT / "examples" / "lifecycle.py"), run_name="__main__")
    return [float(loss) for loss in re.findall(r"loss (\S+)", output.getvalue())]

"""Everything that one, two and three processes run, in that order. The imports are the cost."""

import os
import sys
import warnings
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import LlamaForCausalLM

import hyperinit
from tests.ranks import report
from tests.trainers import edges, loops, runs, task
from tests.trainers.cases import EDGES, RUNS


def join_the_group():
    size, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
    dist.init_process_group("gloo", os.environ["INIT_METHOD"], timedelta(minutes=3), size, rank)


def trainer_runs(folder, alone):
    return {
        str(run): partial(
            runs.TRAINERS[run.trainer],
            run.layout,
            folder / "pretrained" if run.pretrained else None,
            run.mixed,
        )
        for run in RUNS
        if run.is_alone == alone
    }


def edge_checks(size):
    return {name: getattr(edges, name) for name in EDGES[size]}


def plain_runs(folder):
    """What the trainers must match. The pretrained model never meets hyperinit."""
    torch.manual_seed(0)
    LlamaForCausalLM(task.config()).save_pretrained(folder / "pretrained")
    module = hyperinit.materialize(runs.Module(task.deferred(), "one", False), seed=task.SEED)
    torch.manual_seed(task.SEED)
    models = {
        "unseeded": hyperinit.materialize(task.deferred()),
        "new": hyperinit.materialize(task.deferred(), seed=task.SEED),
        "in a LightningModule": module.model,
        "pretrained": LlamaForCausalLM.from_pretrained(folder / "pretrained").train(),
    }
    return {name: task.plain_run(model) for name, model in models.items()}


def save_whole(path):
    state = loops.filled(loops.training_state(lambda model: model))
    loops.go_on(state, loops.HALFWAY)
    torch.save({k: v if k == "step" else v.state_dict() for k, v in state.items()}, path)
    return loops.go_on(state)


def unseeded():
    torch.manual_seed(task.SEED + dist.get_rank())
    return runs.accelerate("fsdp", seed=None)


def one(folder):
    report({"plain": partial(plain_runs, folder), "whole": partial(save_whole, folder / "all.pt")})
    report(trainer_runs(folder, alone=True) | edge_checks(1))
    join_the_group()
    report({"example": partial(loops.lifecycle, folder / "unbroken", task.STEPS)})


def two(folder):
    join_the_group()
    saving = {"folder": folder / "trainer", "save_strategy": "steps", "save_steps": loops.HALFWAY}
    report(
        trainer_runs(folder, alone=False)
        | edge_checks(2)
        | {
            "unseeded": unseeded,
            "to_empty": loops.meta_then_to_empty,
            "hsdp": loops.hsdp_with_a_seed_for_each_rank,
            "save": partial(loops.train_and_save, folder / "dcp"),
            "trainer saves": partial(runs.transformers, "fsdp", bf16_full_eval=True, **saving),
            "example": partial(loops.lifecycle, folder / "run", loops.HALFWAY),
        }
    )


def three(folder):
    join_the_group()
    halfway = str(folder / "trainer" / f"checkpoint-{loops.HALFWAY}")
    report(
        {
            "objects": partial(loops.resume, folder / "dcp"),
            "dictionaries": partial(loops.resume_into_dictionaries, folder / "dcp"),
            "whole file": partial(loops.resume, folder / "all.pt"),
            "misfit": partial(loops.a_misfit_changes_nothing, folder / "dcp"),
            "trainer resumes": partial(runs.transformers, "fsdp", resume=halfway),
            "example": partial(loops.lifecycle, folder / "run", task.STEPS),
        }
    )


if __name__ == "__main__":
    warnings.simplefilter("error", hyperinit.HyperinitWarning)
    [one, two, three][int(os.environ["WORLD_SIZE"]) - 1](Path(sys.argv[1]))
    dist.destroy_process_group()

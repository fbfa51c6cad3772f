"""A rank's peak memory under each trainer, from before the model is built to its first step.

Two real ranks do the runs of ``tests/trainers`` with a large model, and stop where training starts.
"""

import gc
import sys
import time
from contextlib import suppress
from pathlib import Path

from benchmarks import measure
from benchmarks.llamas import SMALL
from tests.ranks import report, results, run_ranks


class Measured(Exception):
    """Ends a run before its first step."""


def until_the_first_step(trainer, layout, source):
    """Notes the figures of the rank that peaks highest above its shard."""
    folder = measure.scratch() / "llama"
    if source == "pretrained" and not folder.exists():
        measure.Contender("saving the checkpoints", "loading.save").run(measure.scratch())
    group = {"LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    arguments = trainer, layout, source, folder.resolve()
    outputs = run_ranks(__file__, 2, *arguments, env_of=lambda r: {"LOCAL_RANK": str(r), **group})
    measure.note(**max(results(outputs, "run"), key=lambda each: each["peak"] - each["held"]))


def _run_rank(trainer, layout, source, folder):
    from transformers import LlamaConfig, LlamaForCausalLM

    from tests.trainers import rank_script, runs, task

    figures = {}

    def stop(model):
        local = (getattr(each, "to_local", each.detach)() for each in model.parameters())
        figures["held"] = sum(each.nbytes for each in local)
        figures["peak"] = measure._memory("VmHWM") - before
        figures["seconds"] = time.perf_counter() - start
        raise Measured

    rank_script.join_the_group()
    task.config, task.state_of = lambda: LlamaConfig(**SMALL), stop
    if source == "plain":
        task.deferred = lambda _: LlamaForCausalLM(task.config())
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before, start = measure._memory("VmRSS"), time.perf_counter()
    with suppress(Measured):
        runs.TRAINERS[trainer](layout, folder if source == "pretrained" else None)
    return figures


if __name__ == "__main__":
    report({"run": lambda: _run_rank(*sys.argv[1:])})

"""What a job is, and the usual forms of its targets."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from benchmarks.measure import MIB, Contender


@dataclass(frozen=True)
class Target:
    """``measure`` takes the median figures by contender, and gives a number to hold to a bound."""

    claim: str
    measure: Callable[[dict], float]
    at_least: float = float("-inf")
    at_most: float = float("inf")


@dataclass(frozen=True)
class Job:
    title: str
    contenders: list[Contender]
    targets: tuple[Target, ...] = ()
    charted: bool = False
    recycled: bool = False  # Each contender frees 4 GiB just before its clock starts.
    prepare: str | None = None  # a function that writes the job's files, once a run


def speed(peer, times, ours="hyperinit"):
    claim = f"{ours}: times as fast as {peer}"
    return Target(claim, lambda f: f[peer]["seconds"] / f[ours]["seconds"], at_least=times)


def time(peer, times, ours="hyperinit"):
    claim = f"{ours}: time, relative to {peer}"
    return Target(claim, lambda f: f[ours]["seconds"] / f[peer]["seconds"], at_most=times)


def overhead(ours="hyperinit", share=1.0):
    claim = f"{ours}: peak above the weights{'' if share == 1 else ' and 5%'}, MiB"
    return Target(claim, lambda f: (f[ours]["peak"] - share * f[ours]["held"]) / MIB, at_most=128)


def pair(function, labels):
    """Contenders that differ in one argument."""
    return [Contender(label, function, (argument,)) for label, argument in labels.items()]


def on_recycled_memory(job, labels, targets):
    contenders = [each for each in job.contenders if each.label in labels]
    title = f"{job.title}, recycled memory"
    return replace(job, title=title, contenders=contenders, targets=targets, recycled=True)

"""Notices when a block's code seeds PyTorch's global generator.

A layer that does so inside ``fork_rng`` has borrowed it for certain values, as one of its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from hyperinit.core.errors import warn
from hyperinit.platforms.torch import internals
from hyperinit.platforms.torch.innermost import BLOCKS
from hyperinit.recording.conditions import builds_a_model
from hyperinit.recording.generators import warn_of_seeding
from hyperinit.recording.patching import Innermost


@dataclass
class _Fork:
    first_seed: int
    was_seeded: bool


_FORKS: Innermost[_Fork] = Innermost()


def has_own_seed(generator: torch.Generator | None) -> bool:
    """Whether the model's code chose the values of a draw that was given this generator."""
    return internals.is_own_generator(generator) or _in_a_seeded_fork()


def _in_a_seeded_fork() -> bool:
    fork = _FORKS.current
    return fork is not None and (fork.was_seeded or torch.initial_seed() != fork.first_seed)


def warn_of_ignored_seed() -> None:
    warn(
        "The model's code drew into a parameter with a seed or generator of its own, which is "
        "ignored: the values come from materialize's seed. To keep them, draw a plain tensor and "
        "copy that into the parameter."
    )


def forking(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    @contextmanager
    def fork_rng(*args: Any, **kwargs: Any) -> Iterator[None]:
        fork = _Fork(torch.initial_seed(), _in_a_seeded_fork())
        # A script that forks around its model only wants to be repeatable, which it is.
        is_a_layers = BLOCKS.current and builds_a_model(torch.nn.Module)
        with original(*args, **kwargs), _FORKS.enter(fork if is_a_layers else None):
            yield

    return fork_rng


def seeding(original: Callable[[int], None]) -> Callable[[int], None]:
    """``torch.manual_seed`` calls this, however it was imported itself."""

    @functools.wraps(original)
    def manual_seed_all(seed: int) -> None:
        if fork := _FORKS.current:
            fork.was_seeded = True
        elif (block := BLOCKS.current) and block.recording and block.recording.defers():
            warn_of_seeding("PyTorch", torch.nn.Module)
        original(seed)

    return manual_seed_all

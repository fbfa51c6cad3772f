"""What a backend promises. Each test of the suite checks one, and names it when it fails."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import ParamSpec

import pytest

Arguments = ParamSpec("Arguments")

DOCS = "docs/plugins.md#what-a-backend-promises"


@dataclass(frozen=True)
class Promise:
    """Decorates a test."""

    name: str
    text: str

    def __call__(self, test: Callable[Arguments, None]) -> Callable[Arguments, None]:
        @functools.wraps(test)
        def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
            __tracebackhide__ = True
            try:
                test(*args, **kwargs)
            except (Exception, pytest.fail.Exception) as error:
                raise AssertionError(
                    f'The promise "{self.name}" is broken: {self.text}\n'
                    f"It is stated in hyperinit's {DOCS}.\n"
                    f"{type(error).__name__}: {error}"
                ) from error

        return checked


DEFERRING = Promise(
    "Deferring",
    "In a block, parameters get a recipe and no memory. Buffers stay real unless they are "
    "included.",
)
BLOCKS = Promise(
    "Blocks",
    "A block affects its own thread until it ends, the innermost wins, and no patch is left "
    "behind.",
)
IDENTITY = Promise(
    "Identity",
    "A tensor keeps its object and its ties, and a copy keeps its recipe.",
)
FIDELITY = Promise(
    "Fidelity",
    "Values are distributed as in plain construction, and the framework computes with them.",
)
SEEDS = Promise(
    "Seeds",
    "A random value depends on the seed, the name and the position, and on nothing else.",
)
WRITES = Promise(
    "Writes",
    "A write to a deferred tensor reaches its values, or is refused. It is never lost.",
)
NO_GARBAGE = Promise(
    "No garbage",
    "Computing with a deferred tensor gives the right values, or is refused.",
)
DTYPES = Promise(
    "Types",
    "`dtype=` rounds each parameter once, and leaves buffers as they are.",
)
SAFETY = Promise(
    "Safety",
    "A fill leaves real tensors alone, and one that is refused or interrupted can be repeated.",
)
SHARDS = Promise(
    "Shards",
    "A rank computes its own part, and the parts join into what one process gets.",
)
LOADING = Promise(
    "Loading",
    "A model gets the stored values, in the framework's layout and in memory of its own.",
)

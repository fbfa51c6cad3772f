"""Notices random values from NumPy's or Python's global generator, which we cannot defer."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from hyperinit.core.errors import warn


class OtherGenerators:
    def __init__(self) -> None:
        self._states = generator_states()

    @contextmanager
    def ignoring(self) -> Iterator[None]:
        """For our own use of a generator, which is none of the model's."""
        unused = [name for name, now in generator_states().items() if self._states.get(name) == now]
        yield
        self._states.update(
            {name: now for name, now in generator_states().items() if name in unused}
        )

    def warn_if_used(self) -> None:
        """Call this when data becomes a tensor. It warns once for each generator."""
        for name, state in generator_states().items():
            if self._states.get(name, state) != state:
                del self._states[name]
                warn(
                    f"The model's code made a tensor after drawing from {name}'s generator. Such "
                    "values are fixed now, so materialize's seed has no effect on them. Seed that "
                    "generator alike on every rank."
                )


def generator_states() -> dict[str, object]:
    """Something that changes whenever one of the generators is used."""
    state: Any = np.random.get_state(legacy=False)["state"]
    return {
        "NumPy": [np.asarray(each).tobytes() for each in state.values()],
        "Python": random.getstate(),
    }

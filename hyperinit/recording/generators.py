"""Notices where the model's code uses generators in ways that a recipe cannot follow."""

from __future__ import annotations

import random
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from hyperinit.core.dtypes import Array, is_floating
from hyperinit.core.errors import warn
from hyperinit.core.recipes.base import Recipe, walk
from hyperinit.core.recipes.kinds import Constant
from hyperinit.recording.conditions import builds_a_model
from hyperinit.recording.patching import Innermost, SharedPatches, patched

# For each generator made without a seed in this thread's blocks: whether it was drawn from since.
_UNSEEDED: Innermost[list[Callable[[], bool]]] = Innermost()


class OtherGenerators:
    """NumPy's and Python's. Their values reach a block as plain data."""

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
        if (unseeded := _UNSEEDED.current) and any(was_used() for was_used in unseeded):
            unseeded.clear()
            warn(
                "The model's code made a tensor after drawing from NumPy's RandomState() or "
                "default_rng() without a seed. Such values differ from rank to rank, whatever "
                "materialize's seed. Give that generator one."
            )

    def warn_if_used_for(self, recipe: Recipe) -> None:
        """A lone number, as in ``fill_(random.random())``, shows only by its many digits."""
        for step in walk(recipe) if recipe.inputs else [recipe]:
            if type(step) is Constant and not _is_round(step.value):
                self.warn_if_used()


def _is_round(value: Array) -> bool:
    if not is_floating(value.dtype) or not np.isfinite(number := float(value)):
        return True
    return number.is_integer() or bool(value.dtype.type(float(f"{number:.2g}")) == value)


def generator_states() -> dict[str, object]:
    """Something that changes whenever one of the global generators is used."""
    return {"NumPy": _state_of(np.random.get_state(legacy=False)), "Python": random.getstate()}


def _state_of(numpys: Any) -> list[object]:
    """In a form that can be compared."""
    return [v.tobytes() if isinstance(v, np.ndarray) else v for v in numpys["state"].values()]


@contextmanager
def noting_unseeded_generators() -> Iterator[None]:
    outer = _UNSEEDED.current
    with _NOTING.installed(), _UNSEEDED.enter([] if outer is None else outer):
        yield


class _NotingBits:
    """Stands for a class of NumPy's bit generators, where its generators look that up by name."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind

    def __call__(self, seed: Any = None) -> Any:
        made = self._kind(seed)
        if seed is None and _UNSEEDED.current is not None:
            first = _state_of(made.state)
            # A `RandomState` that has a seed applies it afterwards, which drops `seed_seq`.
            _UNSEEDED.current.append(lambda: bool(made.seed_seq) and _state_of(made.state) != first)
        return made

    def __instancecheck__(self, thing: object) -> bool:
        return isinstance(thing, self._kind)


@contextmanager
def _noting() -> Iterator[None]:
    with (
        patched(np.random._generator, "PCG64", _NotingBits(np.random.PCG64)),
        patched(np.random.mtrand, "_MT19937", _NotingBits(np.random.MT19937)),
    ):
        yield


_NOTING = SharedPatches(_noting)


def warn_of_seeding(framework: str, layer_type: type) -> None:
    """Call this when a block's code seeds the framework's generator.

    A script does that to be repeatable, which it is. A layer does it to get certain values.
    """
    if builds_a_model(layer_type):
        warn(
            f"The model's code seeded {framework}'s generator, but deferred draws follow "
            "materialize's seed. To keep the values of its own seed, seed and draw inside "
            "`with hyperinit.init_on_device('cpu'):`."
        )


def undisturbed(name: str, run: Callable[[], Array]) -> Array:
    """The result of code that seeds a generator of the whole process, and draws from it.

    No lock keeps other threads from that generator. If there are any, a second run tells.
    """

    def checksum(values: Array) -> int:
        return zlib.crc32(np.ravel(values).view(np.uint8).data)

    others = set(threading.enumerate()) - {threading.current_thread()}
    if all(thread.name.startswith("hyperinit") for thread in others):  # The fill's own never draw.
        return run()
    first, values = checksum(run()), run()
    if checksum(values) != first:
        warn(
            f"Another thread drew random numbers while {name} was using the same generator, so "
            "that tensor does not follow the seed, and its shards will not join. Build the model "
            "again, and fill it before that thread starts."
        )
    return values

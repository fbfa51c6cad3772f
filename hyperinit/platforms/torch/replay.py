"""Recipes that run an operator again, on whole tensors on the CPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from hyperinit.core.dtypes import Array
from hyperinit.platforms.torch import internals
from hyperinit.platforms.torch.arrays import CPU, META, as_array, as_tensor
from hyperinit.platforms.torch.calls import Call, swapped, tensors_in
from hyperinit.platforms.torch.cells import with_strides
from hyperinit.plugins import Draw, Recipe, Replay, Sampler

_SEED = Sampler("seed", lambda shape, seed: np.array(seed, np.int64))


class _Input(NamedTuple):
    number: int
    layout: torch.Tensor  # Sums come out differently in another memory order.


@contextmanager
def one_thread() -> Iterator[None]:
    """Sums and factorisations depend on the number of threads, and random weights must not."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def replayed(call: Call, inputs: Sequence[Recipe], results: Sequence[torch.Tensor]) -> list[Recipe]:
    """Recipes for what the call writes and then for what it returns, from one for each tensor."""
    numbers = iter(range(len(inputs)))
    template = call.map(
        lambda tensor: _Input(next(numbers), torch.empty_like(tensor, device=META)),
        device=CPU,
        generator=None,
    )
    random = call.op.is_random or any(recipe.random for recipe in inputs)
    if call.op.is_random:
        inputs = [*inputs, Draw((), "int64", _SEED)]
    run = partial(_run, template, torch.get_default_dtype(), random)
    return [
        Replay(result.shape, result.dtype, call.op.name, partial(run, which), inputs)
        for which, result in enumerate(results)
    ]


def results_of(call: Call, returned: Any) -> list[torch.Tensor]:
    written = set(map(id, call.written))
    return [*call.written, *(each for each in tensors_in([returned]) if id(each) not in written)]


def _run(template: Call, default: torch.dtype, random: bool, which: int, *arrays: Array) -> Array:
    def tensor(each: _Input) -> torch.Tensor:
        return with_strides(as_tensor(arrays[each.number]), each.layout)

    with ExitStack() as stack:
        for context in (internals.unrecorded(), internals.without_autocast(), torch.no_grad()):
            stack.enter_context(context)
        if random:
            stack.enter_context(one_thread())
        if default != torch.get_default_dtype():
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(default)
        kwargs = {name: swapped(value, tensor, _Input) for name, value in template.kwargs.items()}
        if template.op.is_random:
            stack.enter_context(torch.random.fork_rng(devices=[]))
            torch.default_generator.manual_seed(int(arrays[-1]))
        call = Call(template.func, swapped(template.args, tensor, _Input), kwargs)
        return as_array(results_of(call, call.run())[which])

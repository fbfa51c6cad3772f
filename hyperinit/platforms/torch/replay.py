"""Recipes that run an operator again, on whole tensors on the CPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from hyperinit.core.dtypes import Array
from hyperinit.platforms.torch import internals
from hyperinit.platforms.torch.arrays import CPU, META, as_array, as_tensor
from hyperinit.platforms.torch.calls import Call, swapped, tensors_in
from hyperinit.platforms.torch.storages import with_strides
from hyperinit.plugins import Recipe
from hyperinit.recording import replay


class _Input(NamedTuple):
    number: int
    layout: torch.Tensor  # Sums come out differently in another memory order.


@contextmanager
def one_thread() -> Iterator[None]:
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
    return replay.replayed(
        call.op.name,
        partial(_run, template, torch.get_default_dtype()),
        inputs,
        [(result.shape, result.dtype) for result in results],
        draws=call.op.is_random,
        one_thread=one_thread,
    )


def results_of(call: Call, returned: Any) -> list[torch.Tensor]:
    written = set(map(id, call.written))
    return [*call.written, *(each for each in tensors_in([returned]) if id(each) not in written)]


def _run(
    template: Call, default: torch.dtype, which: int, arrays: Sequence[Array], seed: int | None
) -> Array:
    def tensor(each: _Input) -> torch.Tensor:
        return with_strides(as_tensor(arrays[each.number]), each.layout)

    with ExitStack() as stack:
        for context in (internals.unrecorded(), internals.without_autocast(), torch.no_grad()):
            stack.enter_context(context)
        if default != torch.get_default_dtype():
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(default)
        kwargs = {name: swapped(value, tensor, _Input) for name, value in template.kwargs.items()}
        if seed is not None:
            stack.enter_context(torch.random.fork_rng(devices=[]))
            torch.default_generator.manual_seed(seed)
        call = Call(template.func, swapped(template.args, tensor, _Input), kwargs)
        return as_array(results_of(call, call.run())[which])

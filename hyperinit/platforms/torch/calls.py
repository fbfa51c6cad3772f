"""One call of an ATen operator, and what its schema says about it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from hyperinit.platforms.torch import internals
from hyperinit.platforms.torch.seeding import has_own_seed

# These overwrite their first argument without looking at it.
_OVERWRITING = {
    "bernoulli_", "cauchy_", "copy_", "exponential_", "fill_", "geometric_", "log_normal_",
    "normal_", "random_", "uniform_", "zero_",
}  # fmt: skip
_PLAIN = {int, float, bool, type(None), torch.dtype, torch.device}
_VALUE_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass(frozen=True)
class Operator:
    name: str
    defaults: dict[str, Any]  # of every argument, in order
    written: tuple[str, ...]
    read: tuple[str, ...]
    is_aten: bool
    is_view: bool
    is_pointwise: bool
    is_random: bool
    creates: bool  # a new tensor, from no other tensor's values
    needs_values: bool  # to know what it returns


@functools.cache
def _operator(func: Any) -> Operator:
    schema, name, tags = internals.schema_of(func), func.overloadpacket.__name__, set(func.tags)
    arguments = schema.arguments
    from_template = name.endswith("_like") or name.startswith("new_")
    unread = {each.name for each in arguments if each.is_out}
    if name in _OVERWRITING or from_template:
        unread.add("self")
    written = tuple(each.name for each in arguments if each.is_write)
    read = tuple(a.name for a in arguments if "Tensor" in str(a.type) and a.name not in unread)
    return Operator(
        name=name,
        defaults={each.name: each.default_value for each in arguments},
        written=written,
        read=read,
        is_aten=func.namespace in ("aten", "prim", "prims"),
        is_view=func.is_view or torch.Tag.inplace_view in tags or name in ("_unsafe_view", "set_"),
        is_pointwise=torch.Tag.pointwise in tags,
        is_random=torch.Tag.nondeterministic_seeded in tags,
        creates=not written and not read and any(each.name == "device" for each in arguments),
        needs_values=bool(tags & _VALUE_DEPENDENT),
    )


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    """An operator's arguments and results nest no deeper than lists."""
    found = []
    for value in values:
        if type(value) in _PLAIN:  # Asking whether something is a tensor is slow.
            continue
        if isinstance(value, list | tuple):
            found += tensors_in(value)
        elif isinstance(value, torch.Tensor):
            found.append(value)
    return found


def swapped(value: Any, swap: Callable[[Any], Any], kind: type = torch.Tensor) -> Any:
    if type(value) in (list, tuple):
        return type(value)([swapped(each, swap, kind) for each in value])
    return swap(value) if type(value) not in _PLAIN and isinstance(value, kind) else value


class Call:
    def __init__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs
        self.op = op = _operator(func)
        self.given = given = dict(zip(op.defaults, args, strict=False), **kwargs)
        self.tensors = tensors_in(given.values())
        written = op.written
        if op.name == "native_batch_norm" and self["training"]:
            written = ("running_mean", "running_var")  # Its schema does not admit to this.
        self.written = tensors_in(map(given.get, written))
        self.read = tensors_in(map(given.get, op.read))

    def __getitem__(self, name: str) -> Any:
        """An argument, its default, or ``None`` if the operator has no such argument."""
        return self.given.get(name, self.op.defaults.get(name))

    @property
    def has_own_generator(self) -> bool:
        return self.op.is_random and has_own_seed(self["generator"])

    def map(self, swap: Callable[[torch.Tensor], Any], **changes: Any) -> Call:
        """The call with other tensors, and with changes to the arguments that its schema has."""
        given = {name: swapped(value, swap) for name, value in self.given.items()}
        given.update({name: value for name, value in changes.items() if name in self.op.defaults})
        args = tuple(given.pop(name) for name in list(given)[: len(self.args)])
        return Call(self.func, args, given)

    def run(self) -> Any:
        return self.func(*self.args, **self.kwargs)

    def run_as(self, other: Call) -> Any:
        """Run a mapped call, and return our own tensors where it returns those it wrote."""
        ours = {id(theirs): own for theirs, own in zip(other.written, self.written, strict=True)}
        return swapped(other.run(), lambda tensor: ours.get(id(tensor), tensor))

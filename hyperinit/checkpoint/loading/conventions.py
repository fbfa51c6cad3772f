"""How frameworks differ in naming and storing the same weight.

A role is ``"<layer>.<part>"``. Its part is the tensor's leaf name in PyTorch, and a tensor without
a convention has that name and PyTorch's shape. The layers are ``linear``, ``embedding``,
``conv1d``, ``conv2d``, ``conv3d``, ``conv1d_transpose``, ``batch_norm``, ``instance_norm``,
``layer_norm``, ``group_norm``, ``rms_norm`` and ``prelu``. The parts are ``weight``, ``bias``,
``running_mean``, ``running_var`` and ``num_batches_tracked``.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from hyperinit.core.errors import UsageError
from hyperinit.core.recipes.base import Recipe

BATCH_COUNTER = "num_batches_tracked"  # the one part that a checkpoint or a framework may lack


@dataclass(frozen=True)
class Convention:
    """One role in one framework.

    Attributes:
        leaves: The last segment of the tensor's name, the usual one first. Empty if the
            framework has no such tensor.
        transposed: The matrix is stored as ``[in, out]``.
        extra_axis: Where the framework has a dimension of size 1 that PyTorch has not.
        axes: PyTorch's dimensions in the framework's order, as `numpy.transpose` takes them.
    """

    leaves: tuple[str, ...]
    transposed: bool = False
    extra_axis: int | None = None
    axes: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if self.axes and (self.transposed or sorted(self.axes) != list(range(len(self.axes)))):
            raise UsageError(
                f"A convention's axes list each dimension once, in place of transposed=: {self}."
            )


Conventions: TypeAlias = Mapping[str, Convention]  # one framework's, by role


def convention(table: Conventions, role: str | None) -> Convention:
    """A framework's convention for a role: PyTorch's, unless its table has another."""
    return table.get(role or "") or _pytorchs(role)


@functools.cache
def _pytorchs(role: str | None) -> Convention:
    return Convention((role.partition(".")[2],) if role else ())


def permutation(saved: Convention, own: Convention) -> tuple[int, ...]:
    """The saved dimensions in the loading framework's order. Empty if that is the same."""
    if saved is own:
        return ()
    theirs: Sequence[int]
    ours: Sequence[int]
    theirs, ours = ((1, 0) if each.transposed else each.axes or () for each in (saved, own))
    theirs, ours = theirs or range(len(ours)), ours or range(len(theirs))
    if len(theirs) != len(ours):
        raise UsageError(f"{saved} and {own} disagree on the number of dimensions.")
    return () if list(theirs) == list(ours) else tuple(map(theirs.index, ours))


def is_hidden(order: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether a permutation moves values, but leaves the shape as it was."""
    if len(order) != len(shape) or tuple(shape[dim] for dim in order) != shape:
        return False
    long = [dim for dim in order if shape[dim] > 1]
    return long != sorted(long)


def translated(stored: Recipe, saved: Convention, own: Convention, ndim: int) -> Recipe:
    """A stored tensor as the loading framework lays it out, which is in ``ndim`` dimensions.

    A framework may have layers with and without the extra axis, which moves no value.
    """
    shape = stored.shape
    if (axis := saved.extra_axis) is not None and len(shape) == ndim + 1 and shape[axis] == 1:
        stored = stored.reshape(shape[:axis] + shape[axis + 1 :])
    if (order := permutation(saved, own)) and len(order) == len(stored.shape):
        stored = stored.transpose(order)
    shape = stored.shape
    if (axis := own.extra_axis) is not None and len(shape) == ndim - 1:
        return stored.reshape((*shape[:axis], 1, *shape[axis:]))
    return stored

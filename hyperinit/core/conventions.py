"""How frameworks differ in naming and storing the same weight.

A role is ``"<layer>.<part>"``. Its part is the tensor's leaf name in PyTorch, and a tensor without
a convention has that name and PyTorch's shape. The layers are ``linear``, ``embedding``,
``conv1d``, ``conv1d_transpose``, ``batch_norm``, ``instance_norm``, ``layer_norm``, ``group_norm``,
``rms_norm`` and ``prelu``. The parts are ``weight``, ``bias``, ``running_mean``, ``running_var``
and ``num_batches_tracked``.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Convention:
    """One role in one framework.

    Attributes:
        leaves: The last segment of the tensor's name, the usual one first. Empty if the
            framework has no such tensor.
        transposed: The matrix is stored as ``[in, out]``.
        extra_axis: Where the framework has a dimension of size 1 that PyTorch has not.
    """

    leaves: tuple[str, ...]
    transposed: bool = False
    extra_axis: int | None = None

"""Gives an optimizer, which has no state until its first step, a place for the stored one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from hyperinit.core.errors import MismatchError, listing
from hyperinit.platforms.torch import internals
from hyperinit.platforms.torch.arrays import CPU, torch_dtype


def optimizer_state(
    thing: Any, stored: Mapping[str, Any], names: Mapping[int, Sequence[str]]
) -> OptimizerState | None:
    """``None`` also for a subclass that saves itself in a form of its own."""
    if isinstance(thing, torch.optim.Optimizer) and "param_groups.0.params" in stored:
        return OptimizerState(thing, stored, names)
    return None


class OptimizerState:
    """The optimizer's ``state_dict()`` in the checkpoint's terms: by number, or by name."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        stored: Mapping[str, Any],
        names: Mapping[int, Sequence[str]],
    ) -> None:
        self._optimizer, self._dict = optimizer, optimizer.state_dict()
        groups = _children(stored, "param_groups.")
        if len(groups) != len(optimizer.param_groups):
            raise MismatchError(
                f"has {len(optimizer.param_groups)} parameter groups, and the checkpoint's has "
                f"{len(groups)}."
            )
        self._labels: list[list[Any]] = []
        parameters: dict[Any, torch.Tensor] = {}
        for number, group in enumerate(optimizer.param_groups):
            theirs = groups[str(number)]
            self._labels.append(_labels(number, group, theirs, names))
            parameters.update(zip(self._labels[-1], group["params"], strict=True))
            # Such as the initial rate, which a scheduler adds.
            own = self._dict["param_groups"][number]
            own.update({key: None for key in theirs if key not in own and "." not in key})
        states = _children(stored, "state.")
        self._dict["state"] = dict(_states(optimizer, parameters, states))

    def state_dict(self) -> dict[str, Any]:
        return dict(self._dict)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for number, group in enumerate(state["param_groups"]):
            group["params"] = self._labels[number]
            group.pop("param_names", None)  # They are in the checkpoint's order.
        self._optimizer.load_state_dict(state)


def _children(stored: Mapping[str, Any], prefix: str) -> dict[str, dict[str, Any]]:
    """What lies two levels below. The first may have dots in it, as a parameter's name does."""
    children: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, value in stored.items():
        if name.startswith(prefix):
            rest = name.removeprefix(prefix)
            child, _, key = rest.rpartition(".") if prefix == "state." else rest.partition(".")
            children[child][key] = value
    return dict(children)


def _labels(
    number: int,
    group: Mapping[str, Any],
    theirs: Mapping[str, Any],
    names: Mapping[int, Sequence[str]],
) -> list[Any]:
    """What the checkpoint calls each parameter: found by name if possible, else by position."""
    labels = list(theirs["params"]())
    stored_names = theirs["param_names"]() if "param_names" in theirs else labels
    by_name = dict(zip(stored_names, labels, strict=True))
    given = group.get("param_names") or [None] * len(group["params"])
    spellings = [
        [name for name in (own, *names.get(id(parameter), ())) if name is not None]
        for own, parameter in zip(given, group["params"], strict=True)
    ]
    found = [next((by_name[n] for n in each if n in by_name), None) for each in spellings]
    if any(label is not None for label in found):
        pairs = zip(spellings, found, strict=True)
        if lost := [each[0] if each else "?" for each, label in pairs if label is None]:
            raise MismatchError(f"has {listing(lost)} in group {number}, unlike the checkpoint's.")
        return found
    if len(labels) != len(found):
        raise MismatchError(
            f"has {len(found)} parameters in group {number}, and the checkpoint's has "
            f"{len(labels)}."
        )
    return labels


def _states(
    optimizer: torch.optim.Optimizer,
    parameters: Mapping[Any, torch.Tensor],
    stored: Mapping[str, Mapping[str, Any]],
) -> Iterator[tuple[Any, dict[str, Any]]]:
    entries = {label: stored.get(str(label), {}) for label in parameters}
    labels = set(map(str, parameters))
    nested = [child for child in stored if child.rpartition(".")[0] in labels]
    if nested and not optimizer.state:
        raise MismatchError(
            f"has no state yet, and that of the checkpoint's is nested, as in {nested[0]!r}. "
            "Take one step before you load."
        )
    # A kind of state that has its parameter's shape anywhere, such as a moment, must everywhere.
    moments = {
        key
        for label, parameter in parameters.items()
        for key, value in entries[label].items()
        if parameter.numel() > 1 and getattr(value, "shape", None) == tuple(parameter.shape)
    }
    for label, parameter in parameters.items():
        state = {
            key: value
            for key, value in optimizer.state.get(parameter, {}).items()
            if not getattr(value, "is_meta", False)
        }
        for key, value in entries[label].items():
            if state.get(key) is None:
                state[key] = None if callable(value) else _place(value, parameter, key in moments)
        if state:
            yield label, state


def _place(stored: Any, parameter: torch.Tensor, is_moment: bool) -> torch.Tensor:
    """``load_state_dict`` moves and casts it as the optimizer wants."""
    dtype, is_sharded = torch_dtype(stored.dtype), internals.is_dtensor(parameter)
    is_factor = not is_sharded and _is_factor(stored.shape, tuple(parameter.shape))
    if not is_moment and (not stored.shape or is_factor):
        return torch.zeros(stored.shape, dtype=dtype, device=CPU)
    device = parameter.device
    if parameter.is_meta:
        device = torch.device(parameter.device_mesh.device_type) if is_sharded else CPU
    return torch.zeros_like(parameter, dtype=dtype, device=device)


def _is_factor(shape: Sequence[int], whole: Sequence[int]) -> bool:
    """Whether a tensor holds one value for each row or column, as Adafactor's do."""
    sizes = iter(whole)
    return all(size in sizes for size in shape if size != 1)

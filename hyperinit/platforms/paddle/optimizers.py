"""Gives an optimizer, which has no state until its first step, a place for the stored one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import paddle

from hyperinit.core.errors import MismatchError, listing
from hyperinit.platforms.paddle import internals

_MASTERS = "master_weights"


def optimizer_state(thing: Any, stored: Mapping[str, Any]) -> OptimizerState | None:
    is_optimizer = isinstance(internals.innermost_optimizer(thing), paddle.optimizer.Optimizer)
    return OptimizerState(thing, stored) if is_optimizer else None


class OptimizerState:
    """The optimizer's ``state_dict()`` as after a step. The optimizer gets it once it is loaded."""

    def __init__(self, optimizer: Any, stored: Mapping[str, Any]) -> None:
        self._inner = internals.innermost_optimizer(optimizer)
        self._parameters = internals.optimized_parameters(self._inner)
        self._spellings = {_unsharded(name): name for name in stored}
        # An accumulator's name is its parameter's, an underscore, and more.
        stems = {n[:at] for n in self._spellings for at, char in enumerate(n) if char == "_"}
        trained = [each for each in self._parameters if _unsharded(each.name) in stems]
        state, self._adopt = internals.state_after_a_step(optimizer, trained)
        self._masters = state.pop(_MASTERS, {})
        state |= {f"{_MASTERS}.{name}": master for name, master in self._masters.items()}
        self._dict = {self._spellings.get(_unsharded(n), n): each for n, each in state.items()}

        unclaimed = [n for n, each in stored.items() if n not in self._dict and not callable(each)]
        lost = [each.name for each in self._parameters if _unsharded(each.name) not in stems]
        if unclaimed and lost:
            raise MismatchError(
                f"finds no state for {listing(lost)}, and no place for {listing(unclaimed, 3)}. "
                "Paddle numbers layers in the order in which a process builds them: build the "
                "model as the run that saved it did, or under paddle.utils.unique_name.guard()."
            )

    def state_dict(self) -> dict[str, Any]:
        return self._dict

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._adopt()
        if "LR_Scheduler" in state:
            internals.scheduler_of(self._inner).set_state_dict(state["LR_Scheduler"])
        for parameter in self._parameters:  # A master that was not stored must follow its weight.
            master = self._masters.get(parameter.name)
            is_stored = _unsharded(f"{_MASTERS}.{parameter.name}") in self._spellings
            if master is not None and not is_stored:
                paddle.assign(parameter.detach().astype("float32"), master)


def _unsharded(name: str) -> str:
    """``shard_tensor`` adds this to a parameter's name, so it depends on the layout."""
    return name.replace(".dist", "")

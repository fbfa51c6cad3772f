"""Gives an optimizer, which has no state until its first step, a place for the stored one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import paddle

from hyperinit.core.errors import MismatchError, listing
from hyperinit.platforms.paddle import internals


def optimizer_state(thing: Any, stored: Mapping[str, Any]) -> OptimizerState | None:
    is_optimizer = isinstance(internals.innermost_optimizer(thing), paddle.optimizer.Optimizer)
    return OptimizerState(thing, stored) if is_optimizer else None


class OptimizerState:
    """The optimizer's ``state_dict()`` as after a step. The optimizer gets it once it is loaded."""

    def __init__(self, optimizer: Any, stored: Mapping[str, Any]) -> None:
        self._inner, self._stored = internals.innermost_optimizer(optimizer), stored
        self._parameters = internals.optimized_parameters(self._inner)
        # An accumulator's name is its parameter's, an underscore, and more.
        stems = {name[:at] for name in stored for at, char in enumerate(name) if char == "_"}
        trained = [each for each in self._parameters if each.name in stems]
        self._dict, self._adopt = internals.state_after_a_step(optimizer, trained)
        unclaimed = [n for n, v in stored.items() if n not in self._dict and not callable(v)]
        unclaimed = [name for name in unclaimed if not name.startswith("master_weights.")]
        if unclaimed and (lost := [p.name for p in self._parameters if p.name not in stems]):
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
        masters = state.get("master_weights", {})
        for parameter in self._parameters:  # A master that was not stored must follow its weight.
            if parameter.name in masters and f"master_weights.{parameter.name}" not in self._stored:
                paddle.assign(parameter.detach().astype("float32"), masters[parameter.name])

"""transformers' `Trainer`, for deferred models."""

from __future__ import annotations

from typing import Any

import transformers

from hyperinit.trainers.accelerate import Accelerator
from hyperinit.trainers.filling import is_deferred

__all__ = ["Trainer"]


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` that fills a deferred model, with the seed of its arguments.

    It also works as a first base class beside another trainer's.
    """

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        # The base class takes no accelerator from outside, so we adopt the one that it has made.
        self.accelerator.__class__ = Accelerator
        self.accelerator._weights_seed = self.args.seed
        # Without FSDP, the model is moved and resumed before the accelerator prepares it.
        if self.model is not None:
            self.accelerator._fill_unless_sharding(self.model)

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        model = super().call_model_init(*args, **kwargs)
        self.accelerator._weights_seed = self.args.seed  # A trial may have chosen another.
        self.accelerator._fill_unless_sharding(model)
        return model

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        """Options such as ``bf16_full_eval`` ask for this even before FSDP shards the model."""
        if not is_deferred(model):
            super()._move_model_to_device(model, device)

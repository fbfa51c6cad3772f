"""accelerate's `Accelerator`, for deferred models."""

from __future__ import annotations

from typing import Any

import accelerate
import torch

from hyperinit.core.errors import BackendError
from hyperinit.trainers.filling import fill, is_deferred, refuse_flattening

__all__ = ["Accelerator"]


class Accelerator(accelerate.Accelerator):
    """An `accelerate.Accelerator` that fills the deferred models which it prepares.

    Args:
        seed: As in `materialize`. By default from PyTorch's generator: rank 0's if sharded.
    """

    def __init__(self, *args: Any, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._weights_seed = seed

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        models = [each for each in args if isinstance(each, torch.nn.Module)]
        for model in models:
            self._fill_unless_sharding(model)
        if not (self.is_fsdp2 and any(map(is_deferred, models))):
            return super().prepare(*args, **kwargs)

        plugin = self.state.fsdp_plugin
        optimizers = [each for each in args if isinstance(each, torch.optim.Optimizer)]
        counts = [_parameter_count(each) for each in optimizers]
        # That option has rank 0 broadcast its weights. It has none, and each rank gets its own.
        broadcasts, plugin.cpu_ram_efficient_loading = plugin.cpu_ram_efficient_loading, False
        try:
            prepared = super().prepare(*args, **kwargs)
        finally:
            plugin.cpu_ram_efficient_loading = broadcasts
        if counts != [_parameter_count(each) for each in optimizers]:
            raise BackendError(
                f"accelerate {accelerate.__version__} tells parameters apart by their addresses, "
                "and has mixed up the optimizer's deferred ones. Upgrade it to 1.16 or later."
            )
        for model in models:  # FSDP2 shards in place.
            fill(model, self._weights_seed, self.device)
        return prepared

    def prepare_model(
        self,
        model: torch.nn.Module,
        device_placement: bool | None = None,
        evaluation_mode: bool = False,
    ) -> Any:
        if evaluation_mode:  # Nothing will be sharded.
            fill(model, self._weights_seed, self.device)
        else:
            self._fill_unless_sharding(model)
        return super().prepare_model(model, device_placement, evaluation_mode)

    def _fill_unless_sharding(self, model: torch.nn.Module) -> None:
        if self.is_fsdp2:
            return
        if self.distributed_type == accelerate.DistributedType.FSDP:
            refuse_flattening(model, "FSDP1", "fsdp_version=2")
        if getattr(self.state.deepspeed_plugin, "zero_stage", None) == 3:
            refuse_flattening(model, "DeepSpeed's ZeRO-3", "FSDP2")
        fill(model, self._weights_seed, self.device)


def _parameter_count(optimizer: torch.optim.Optimizer) -> int:
    return len({id(each) for group in optimizer.param_groups for each in group["params"]})

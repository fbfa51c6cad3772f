"""Lightning's `Fabric`, and a callback for its `Trainer`, for deferred models."""

from __future__ import annotations

from typing import Any

import lightning
from lightning.fabric import strategies as fabric_strategies
from lightning.pytorch import strategies as trainer_strategies

from hyperinit.trainers.filling import fill, refuse_flattening

__all__ = ["Fabric", "Materialize"]


class Fabric(lightning.Fabric):
    """A `lightning.Fabric` that fills the deferred models which it sets up.

    Args:
        seed: As in `materialize`. By default from PyTorch's generator: rank 0's if sharded.
    """

    def __init__(self, *, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._weights_seed = seed
        if isinstance(self.strategy, fabric_strategies.ModelParallelStrategy):
            # Right after this function, the strategy would initialise the model in its own way.
            parallelize = self.strategy._parallelize_fn

            def parallelize_and_fill(model: Any, mesh: Any) -> Any:
                result = parallelize(model, mesh)
                fill(model if result is None else result, seed, self.device)
                return result

            self.strategy._parallelize_fn = parallelize_and_fill

    def setup(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        self._fill_unless_sharding(module)
        return super().setup(module, *args, **kwargs)

    def setup_module(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        self._fill_unless_sharding(module)
        return super().setup_module(module, *args, **kwargs)

    def _fill_unless_sharding(self, module: Any) -> None:
        if not isinstance(self.strategy, fabric_strategies.ModelParallelStrategy):
            _refuse_flattening(module, self.strategy)
            fill(module, self._weights_seed, self.device)


class Materialize(lightning.Callback):
    """Fills a deferred `LightningModule`, after its ``configure_model`` has sharded it.

    Args:
        seed: As in `materialize`. By default from PyTorch's generator: rank 0's if sharded.
    """

    def __init__(self, *, seed: int | None = None) -> None:
        self._seed = seed

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        def fill_module() -> None:
            _refuse_flattening(pl_module, trainer.strategy)
            fill(pl_module, self._seed, trainer.strategy.root_device)

        def configure_and_fill() -> None:
            del pl_module.configure_model
            pl_module.configure_model()
            fill_module()

        if type(pl_module).configure_model is lightning.LightningModule.configure_model:
            fill_module()
        else:
            # No callback runs between that hook and the strategy's first use of the weights.
            pl_module.configure_model = configure_and_fill


def _refuse_flattening(model: Any, strategy: Any) -> None:
    if isinstance(strategy, fabric_strategies.FSDPStrategy | trainer_strategies.FSDPStrategy):
        refuse_flattening(model, "FSDPStrategy", "ModelParallelStrategy with fully_shard")
    if getattr(strategy, "zero_stage_3", False):
        refuse_flattening(model, "DeepSpeed's ZeRO-3", "ModelParallelStrategy with fully_shard")

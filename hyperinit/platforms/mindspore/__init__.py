"""The MindSpore backend. Its submodules are private."""

from __future__ import annotations

import sys
from typing import TypeVar

from hyperinit import ShardPlan, materialize
from hyperinit.plugins import (
    Backend,
    BackendError,
    BackendRegistration,
    Convention,
    UsageError,
    hookimpl,
)

__all__ = ["init_parameters"]

_Cell = TypeVar("_Cell")

# mindspore.nn's name comes first, then mindspore.mint.nn's, then a lone layer's Parameter.name.
_CONVENTIONS = {
    "embedding.weight": Convention(("embedding_table", "weight")),
    "conv1d.weight": Convention(("weight",), extra_axis=2),
    "conv1d_transpose.weight": Convention(("weight",), extra_axis=2),
    "prelu.weight": Convention(("w", "weight", "a")),
    **{
        f"{norm}.{part}": Convention((leaf, part))
        for norm in ("batch_norm", "instance_norm", "layer_norm", "group_norm")
        for part, leaf in (("weight", "gamma"), ("bias", "beta"))
    },
    **{
        f"{norm}.{part}": Convention(leaves)
        for norm in ("batch_norm", "instance_norm")
        for part, leaves in (
            ("running_mean", ("moving_mean", "running_mean", "mean")),
            ("running_var", ("moving_variance", "running_var", "variance")),
            ("num_batches_tracked", ()),
        )
    },
}


def init_parameters(
    cell: _Cell, stage_index: int = 0, *, seed: int | None = None, plan: ShardPlan | None = None
) -> _Cell:
    """Fill this rank's part of every parameter that has a pending initialiser.

    This is `hyperinit.materialize`, for cells built under `hyperinit.init_empty_weights` or
    MindSpore's ``no_init_parameters``.

    Args:
        cell: The model, or one pipeline stage of it.
        stage_index: Unless it is 0, part of every name, so that stages share no values.
        seed: The default is ``mindspore.get_seed()``, else 0.
        plan: The layout of parameters that have neither ``layout`` nor ``hsdp_init_index``.
    """
    _import_mindspore()
    import mindspore

    from hyperinit.platforms.mindspore.tensors import ONLY_INITIALISERS

    if not isinstance(cell, mindspore.nn.Cell):
        raise UsageError(f"cell must be a mindspore.nn.Cell, not {type(cell).__qualname__}.")
    if not isinstance(stage_index, int) or isinstance(stage_index, bool):
        raise UsageError(f"stage_index must be an int, not {stage_index!r}.")
    if seed is None:
        seed = mindspore.get_seed() or 0
    rename = {"": f"<stage {stage_index}>"} if stage_index else None
    token = ONLY_INITIALISERS.set(True)
    try:
        materialize(cell, seed=seed, plan=plan, rename=rename)
    finally:
        ONLY_INITIALISERS.reset(token)
    return cell


def _import_mindspore() -> None:
    try:
        import mindspore  # noqa: F401
    except ImportError as error:
        if "paddle" not in sys.modules or isinstance(error, ModuleNotFoundError):
            raise BackendError(f"MindSpore cannot be imported: {error}") from error
        raise BackendError(
            "MindSpore cannot be imported once Paddle has been, because their oneDNN libraries "
            f"clash. Start again, and import mindspore before paddle. ({error})"
        ) from error
    from hyperinit.platforms.mindspore import versions

    versions.check()


def _load() -> Backend:
    _import_mindspore()
    from hyperinit.platforms.mindspore.backend import MindSporeBackend

    return MindSporeBackend()


@hookimpl
def hyperinit_backends() -> list[BackendRegistration]:
    return [
        BackendRegistration(
            name="mindspore",
            modules=["mindspore"],
            interface=1,
            load=_load,
            conventions=_CONVENTIONS,
        )
    ]

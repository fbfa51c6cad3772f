"""The PaddlePaddle backend. Its submodules are private."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hyperinit.plugins import Backend, BackendRegistration, Convention, hookimpl

if TYPE_CHECKING:
    from hyperinit.platforms.paddle.input_spec import DistributedInputSpec

__all__ = ["DistributedInputSpec"]

_CONVENTIONS = {
    "linear.weight": Convention(("weight",), transposed=True),
    "prelu.weight": Convention(("_weight",)),
    "batch_norm.running_mean": Convention(("_mean",)),
    "batch_norm.running_var": Convention(("_variance",)),
    "batch_norm.num_batches_tracked": Convention(()),
    "instance_norm.weight": Convention(("scale",)),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from hyperinit.platforms.paddle import input_spec

    return getattr(input_spec, name)


def _load() -> Backend:
    from hyperinit.platforms.paddle import versions

    versions.check()
    from hyperinit.platforms.paddle.backend import PaddleBackend

    return PaddleBackend()


@hookimpl
def hyperinit_backends() -> list[BackendRegistration]:
    return [
        BackendRegistration(
            name="paddle", modules=["paddle"], interface=1, load=_load, conventions=_CONVENTIONS
        )
    ]

"""The PyTorch backend. Its submodules are private."""

from __future__ import annotations

from hyperinit.plugins import Backend, BackendRegistration, hookimpl

__all__: list[str] = []


def _load() -> Backend:
    from hyperinit.platforms.torch import versions

    versions.check()
    from hyperinit.platforms.torch.backend import TorchBackend

    return TorchBackend()


@hookimpl
def hyperinit_backends() -> list[BackendRegistration]:
    return [BackendRegistration(name="torch", modules=["torch"], interface=1, load=_load)]

"""The built-in plugins for model libraries. The submodules are private."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import Any

from hyperinit.plugins import LibraryRegistration, hookimpl

__all__: list[str] = []


def _later(ours: str) -> Callable[[], Any]:
    """Calls ``"module:name"`` of this package, which is imported only then."""
    return lambda: pkgutil.resolve_name(f"{__name__}.{ours}")()


def _library(name: str, module: str, ours: str, **more: Any) -> LibraryRegistration:
    return LibraryRegistration(name=name, module=module, interface=1, load=_later(ours), **more)


@hookimpl
def hyperinit_libraries() -> list[LibraryRegistration]:
    return [
        _library(
            "peft", "peft.peft_model", "peft:Peft", _patches=_later("peft_in_a_block:patches")
        ),
        _library(
            "transformers",
            "transformers.modeling_utils",
            "transformers.library:Transformers",
            _patches=_later("transformers.from_pretrained:patches"),
        ),
        _library("diffusers", "diffusers.models.modeling_utils", "diffusers:Diffusers"),
        _library("paddlenlp", "paddlenlp.transformers.model_utils", "paddlenlp:PaddleNLP"),
        _library(
            "paddleformers", "paddleformers.transformers.model_utils", "paddleformers:PaddleFormers"
        ),
        _library(
            "mindone.transformers",
            "mindone.transformers.modeling_utils",
            "mindone:MindOneTransformers",
        ),
        _library(
            "mindone.diffusers",
            "mindone.diffusers.models.modeling_utils",
            "mindone:MindOneDiffusers",
        ),
    ]

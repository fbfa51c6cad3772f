"""Stand-ins for a model, to put a library's own questions to one that an engine has changed."""

from __future__ import annotations

from typing import Any

from hyperinit.plugins.registry import registry


def layers_of(module: Any) -> list[tuple[str, Any]]:
    """Each PyTorch module under the prefix that its tensors' names have without wrappers."""
    return list(registry().backends["torch"].adapter()._layers(module))


def stand_in(module: Any, **attributes: object) -> Any:
    """An object that shares a module's contents, with some attributes or methods replaced.

    It has the class that the module was built with. FSDP2 swaps in a subclass, which a library
    would take for the user's own.
    """
    built = next(
        kind
        for kind in type(module).__mro__
        if not any(base.__module__.startswith("torch.distributed") for base in kind.__mro__)
    )
    double: Any = object.__new__(built)
    vars(double).update(vars(module), **attributes)
    return double


def as_built(model: Any) -> Any:
    """A model whose configured submodels have their own classes again, and no wrappers' names."""
    inner = [
        (prefix.rstrip("."), stand_in(layer))
        for prefix, layer in layers_of(model)
        if "config" in vars(layer)
    ]
    return stand_in(model, named_modules=lambda **_: iter(inner))

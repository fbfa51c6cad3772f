"""Finds a model's cells and tensors, and their names, kinds and roles."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from mindspore import Parameter, Tensor, mint, nn

from hyperinit.platforms.mindspore import internals
from hyperinit.platforms.mindspore.records import record_of

_LAYERS: dict[str, Any] = {
    "linear": (nn.Dense, nn.Linear),
    "embedding": (nn.Embedding, mint.nn.Embedding),
    "conv1d": nn.Conv1d,  # mint's has PyTorch's shape, and so needs no role.
    "conv1d_transpose": nn.Conv1dTranspose,
    "batch_norm": internals.BATCH_NORMS,
    "instance_norm": internals.INSTANCE_NORMS,
    "layer_norm": (nn.LayerNorm, mint.nn.LayerNorm),
    "group_norm": (nn.GroupNorm, mint.nn.GroupNorm),
    "prelu": (nn.PReLU, mint.nn.PReLU),
}
_STATISTICS = {
    "moving_mean": "running_mean",
    "running_mean": "running_mean",
    "moving_variance": "running_var",
    "running_var": "running_var",
    "num_batches_tracked": "num_batches_tracked",
}
_PARTS = {
    **dict.fromkeys(("weight", "gamma", "embedding_table", "w"), "weight"),
    **dict.fromkeys(("bias", "beta"), "bias"),
    **_STATISTICS,
}


class Member(NamedTuple):
    name: str
    tensor: Any
    kind: Literal["parameter", "buffer", "attribute"]
    persistent: bool
    role: str | None = None


def is_running_statistic(leaf: str, parameter: Any) -> bool:
    """MindSpore keeps these as parameters."""
    return leaf in _STATISTICS and parameter is not None and not parameter.requires_grad


def members(model: Any) -> Iterator[Member]:
    """Registered tensors under every name, then the deferred ones that are merely held."""
    if not isinstance(model, nn.Cell):
        yield Member(getattr(model, "name", ""), model, "parameter", True)
        return
    cells = list(_cells(model, "", ()))
    seen = {id(cell) for _, cell in cells}
    for prefix, cell in cells:
        for member in _registered(prefix, cell):
            seen.add(id(member.tensor))
            yield member
    for prefix, cell in cells:  # This loop takes in the cells that it finds in lists.
        for name, value in _held(prefix, cell):
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, Tensor) and _waits(value, cell):
                kind = "parameter" if isinstance(value, Parameter) else "attribute"
                yield Member(name, value, kind, False)  # type: ignore[arg-type]
            elif isinstance(value, nn.Cell):
                inner = list(_cells(value, f"{name}.", ()))
                if any(each is cell for _, each in inner):  # It only points back to a parent.
                    continue
                cells += inner
                seen.update(id(each) for _, each in inner)
                for member in (each for place in inner for each in _registered(*place)):
                    if id(member.tensor) not in seen and _waits(member.tensor, cell):
                        seen.add(id(member.tensor))
                        yield member._replace(persistent=False)


def cells_in(model: Any) -> list[Any]:
    return [cell for _, cell in _cells(model, "", ())] if isinstance(model, nn.Cell) else []


def _cells(cell: Any, prefix: str, parents: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    """A shared cell appears under each of its names. A wrapper comes after its model."""
    parents += (id(cell),)
    children = internals.children(cell)
    children = {n: c for n, c in children.items() if c is not None and id(c) not in parents}
    wrapped = [name for name in children if internals.is_wrapped(cell, name)]
    for name in wrapped:
        yield from _cells(children.pop(name), prefix, parents)
    yield prefix, cell
    for name, child in children.items():
        yield from _cells(child, f"{prefix}{name}.", parents)


def _registered(prefix: str, cell: Any) -> Iterator[Member]:
    parameters = internals.parameters(cell)
    layers = (layer for layer, kinds in _LAYERS.items() if isinstance(cell, kinds))
    layer = next(layers, None) if parameters else None
    for leaf, parameter in parameters.items():
        if parameter is not None:
            role = f"{layer}.{_PARTS[leaf]}" if layer and leaf in _PARTS else None
            statistic = is_running_statistic(leaf, parameter)
            yield Member(
                prefix + leaf, parameter, "buffer" if statistic else "parameter", True, role
            )
    for leaf, buffer in internals.buffers(cell).items():
        if buffer is not None:
            yield Member(prefix + leaf, buffer, "buffer", internals.is_persistent(cell, leaf))


def _held(prefix: str, cell: Any) -> Iterator[tuple[str, Any]]:
    """Tensors among a cell's attributes, and tensors and cells in its lists and dictionaries."""

    def inside(name: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
        if isinstance(value, list | tuple | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            for key, item in items if depth < 3 else ():
                if not isinstance(item, int | float | str):
                    yield from inside(f"{name}.{key}", item, depth + 1)
        elif isinstance(value, Tensor) or (depth and isinstance(value, nn.Cell)):
            yield name, value

    for name, value in internals.attributes(cell):
        if value is not None and not isinstance(value, int | str):
            yield from inside(prefix + name, value, 0)


def _waits(tensor: Any, cell: Any) -> bool:
    if record := record_of(tensor):
        return internals.parameters(cell).get(record.twin or "") is None
    return isinstance(tensor, Parameter) and bool(tensor.has_init)

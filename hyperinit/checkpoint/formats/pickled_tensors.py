"""Finds every tensor in a pickle: in its containers, and inside objects of any class."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from hyperinit.checkpoint.formats.pickles import Instance, Items, Payload, Table, TupleItems
from hyperinit.checkpoint.io.damage import damaged
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.stored.nesting import Incidental, Keys, flatten
from hyperinit.checkpoint.stored.tensors import StoredTensor, recipe_of, saver_of

T = TypeVar("T")

# A name that we make up has at most so many segments, of so many characters each.
_SEGMENTS = 12
_CHARACTERS = 80

_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


def tensors_in(
    tree: Any, file: CheckpointPath, tensor_of: Callable[[Any], T | None]
) -> dict[Keys, T | Incidental]:
    """By the keys, attributes and positions that lead to them. ``tensor_of`` is as in `flatten`."""
    made: dict[int, T | None] = {}

    def tensor(value: Any) -> T | None:
        if isinstance(value, Instance) and id(value) not in made:
            made[id(value)] = tensor_of(value)
        return made.get(id(value))

    found: dict[Keys, T | Incidental] = dict(flatten(tree, file, tensor))
    modules = [value for _, value in _walk(tree, tensor) if _is_module(value)]
    if modules:
        _give_state_dicts(modules, file)
        in_modules = flatten(tree, file, tensor)
        found = {k: found[k] if k in found else incidental(t) for k, t in in_modules.items()}
    named = set(map(id, (in_modules if modules else found).values()))
    taken = set(map(".".join, found))
    for keys, value in _walk(tree, tensor):
        if (unnamed := tensor(value)) is not None and id(unnamed) not in named:
            if ".".join(keys) in taken:
                keys = (*keys, f"#{len(found)}")
            taken.add(".".join(keys))
            found[keys] = incidental(unnamed)
    return found


def incidental(tensor: T) -> T | Incidental:
    if isinstance(tensor, StoredTensor):
        return Incidental(recipe_of(tensor), saver_of(tensor))
    return tensor


def _is_module(value: Any) -> bool:
    """Whether it is a ``torch.nn.Module``, whatever its class is called."""
    return isinstance(value, Instance) and all(
        isinstance(value.attribute(name), Table) for name in _MODULE_TABLES
    )


def _give_state_dicts(modules: list[Instance], file: CheckpointPath) -> None:
    """Make each module a mapping of what its ``state_dict()`` would hold."""
    allowance = file.size  # Modules can share their tables.
    for module in modules:
        tables = [module.attribute(name) for name in _MODULE_TABLES]
        unsaved = module.attribute("_non_persistent_buffers_set")
        if isinstance(unsaved, Instance):  # Protocols 2 and 3 spell a set as a call.
            unsaved = unsaved.args[0]
        unsaved = unsaved or ()
        allowance -= len(unsaved) + sum(map(len, tables))
        if allowance < 0:
            raise damaged(file, "its modules repeat each other beyond the limit")
        for table in tables:
            module.update(table)
        for name in unsaved:
            module.pop(name, None)
        module.state = None


def _walk(tree: Any, tensor: Callable[[Any], object]) -> Iterator[tuple[Keys, Any]]:
    """Each container and object once, by the shortest way to it. Tensors are not entered."""
    queue: deque[tuple[Keys, Any]] = deque([((), tree)])
    seen = {id(tree)}
    while queue:
        keys, value = queue.popleft()
        yield keys, value
        for key, child in _children(value) if tensor(value) is None else ():
            if isinstance(child, Items | Table) and id(child) not in seen:
                seen.add(id(child))
                longer = key is not None and len(keys) < _SEGMENTS
                queue.append(((*keys, str(key)[:_CHARACTERS]) if longer else keys, child))


def _children(value: Any) -> Iterator[tuple[object, Any]]:
    """With the key ``None`` for those that add nothing to a name."""
    if isinstance(value, Items):
        yield from enumerate(value)
    elif isinstance(value, Table):
        for position, (key, child) in enumerate(value.items()):
            if isinstance(child, Items | Table):
                yield _spelled(key, position), child
            yield f"key{position}", key
    if isinstance(value, Instance):
        state = value.state
        with_slots = isinstance(state, TupleItems) and len(state) == 2
        for part in (*(state if with_slots else [state]), value.appended, value.args):
            yield None, part


def _spelled(key: Any, position: int) -> object:
    if isinstance(key, TupleItems) and 0 < len(key) <= _SEGMENTS:
        return ".".join(str(_spelled(None if isinstance(k, Items) else k, position)) for k in key)
    if isinstance(key, Payload) and key.kind in ("text", "bytes"):
        return key.file.read(key.offset, min(key.size, _CHARACTERS)).decode(errors="replace")
    return key if isinstance(key, str | int | float) else position

"""Flattens nested containers to dotted names, and finds the weights among them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

from hyperinit.checkpoint.stored.tensors import StoredTensor
from hyperinit.core.errors import CheckpointError

Keys: TypeAlias = tuple[str, ...]
T = TypeVar("T")

MAX_DEPTH = 32
MAX_NAME_LENGTH = 1024
MAX_REPEATS = 16  # Containers that are referred to more than once may multiply entries by this.

# The first that is present holds the weights.
_WEIGHT_KEYS = ("state_dict", "model", "model_state_dict", "module")


class Incidental(StoredTensor):
    """A tensor outside any state dict: in a pickled object, say, which may be an untrained model.

    Such tensors are taken for the weights only where no state dict has a better claim.
    """

    __slots__ = ()


def flatten(tree: object, where: object, tensor_of: Callable[[Any], T | None]) -> dict[Keys, T]:
    """The tensors in nested mappings, lists and tuples, by the keys that lead to them.

    ``tensor_of`` gives ``None`` for anything else. A tuple as a key stands for nested keys.
    """
    if isinstance(tree, dict) and _is_flat(tree):
        return dict(zip(zip(tree), tree.values(), strict=True))
    found: dict[Keys, T] = {}
    holds_tensors: dict[int, bool] = {}  # by id; False also while a container is being visited
    kept = []  # so that no id is used twice
    allowance = 1024

    def visit(value: object, keys: Keys) -> bool:
        nonlocal allowance
        if (tensor := tensor_of(value)) is not None:
            if len(keys) > MAX_DEPTH or sum(map(len, keys)) > MAX_NAME_LENGTH:
                raise _beyond(where, f"a name of more than {MAX_NAME_LENGTH} characters")
            if keys in found:
                raise _named_twice(where, ".".join(keys))
            found[keys] = tensor
            return True
        if not isinstance(value, Mapping | list | tuple) or holds_tensors.get(id(value)) is False:
            return False
        if len(keys) >= MAX_DEPTH:
            raise _beyond(where, f"more than {MAX_DEPTH} levels of nesting")
        allowance += -len(value) if id(value) in holds_tensors else MAX_REPEATS * len(value)
        if allowance < 0:
            raise _beyond(where, f"containers that repeat each other over {MAX_REPEATS} times")
        holds_tensors[id(value)] = False
        kept.append(value)
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        results = [visit(child, (*keys, *_segments(key))) for key, child in items if _is_name(key)]
        holds_tensors[id(value)] = any(results)
        return holds_tensors[id(value)]

    visit(tree, ())
    return found


def _is_flat(tree: Mapping[Any, Any]) -> bool:
    """Whether it only maps names to stored tensors, as most formats' results do."""
    kinds = {*map(type, tree)}, {*map(type, tree.values())}
    return kinds == ({str}, {StoredTensor}) and max(map(len, tree)) <= MAX_NAME_LENGTH


def _is_name(key: object) -> bool:
    return isinstance(key, str | int | float | tuple)


def keys_of(name: str, nesting: object) -> Keys:
    """The keys that a distributed checkpoint flattened into a name, if it tells them."""
    if isinstance(nesting, list) and len(nesting) <= MAX_DEPTH:
        keys = tuple(map(str, nesting))
        if ".".join(keys) == name:
            return keys
    return (name,)


def _segments(key: object) -> Keys:
    return tuple(map(str, key)) if isinstance(key, tuple) else (str(key),)


def _beyond(where: object, what: str) -> CheckpointError:
    return CheckpointError(f"{where} has {what}, which is beyond the limit for a checkpoint.")


def _named_twice(where: object, name: str) -> CheckpointError:
    return CheckpointError(f"{where} has two tensors that are both named {name!r}. Rename one.")


def dotted(tensors: Mapping[Keys, T], where: object) -> dict[str, T]:
    named = dict(zip(map(".".join, tensors), tensors.values(), strict=True))
    if len(named) < len(tensors):
        uses = Counter(map(".".join, tensors))
        raise _named_twice(where, next(name for name in uses if uses[name] > 1))
    return named


def weights_in(tensors: Mapping[Keys, T], where: object, wanted: Collection[str]) -> dict[str, T]:
    """What is nested under a key such as ``model``, named from there; else everything.

    It is everything also if a ``wanted`` name speaks of what lies beside that key, such as ``ema``.
    """
    in_state_dicts = [keys for keys, each in tensors.items() if not isinstance(each, Incidental)]
    root = _weights_root(in_state_dicts)
    incidental = len(tensors) - len(in_state_dicts)
    if not root and incidental and incidental > sum(len(keys) == 1 for keys in in_state_dicts):
        root = _weights_root(tensors)
    if not root:
        return dotted(tensors, where)
    inside = {keys[len(root) :]: t for keys, t in tensors.items() if keys[: len(root)] == root}
    beside = {
        next((key for key, own in zip(keys, root, strict=False) if key != own), "")
        for keys in tensors
    }
    if beside := {key.partition(".")[0] for key in beside if key} & _words(wanted):
        beside -= _words(map(".".join, inside))
    return dotted(tensors if beside else inside, where)


def _words(names: Iterable[str]) -> set[str]:
    return {word for name in names for word in name.split(".")}


def _weights_root(paths: Collection[Keys]) -> Keys:
    nested = [keys for keys in paths if len(keys) > 1]
    firsts = {keys[0] for keys in nested}
    key = next((key for key in _WEIGHT_KEYS if key in firsts), None)
    if key is not None:
        return (key, *_weights_root([keys[1:] for keys in nested if keys[0] == key]))
    # One wrapper around everything, as in {"app": {"model": ..., "optimizer": ...}}.
    if len(firsts) == 1 and len(nested) == len(paths):
        inner = _weights_root([keys[1:] for keys in nested])
        return (*firsts, *inner) if inner else ()
    return ()

"""Saves a model with its library, loads it in several ways, and compares with the library."""

from __future__ import annotations

import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import hyperinit
from zoo.cases import Tensor
from zoo.compare import ALTERED, FAILED, MATCH, UNBUILT, WARNED, WRONG, Result, cause_of
from zoo.torch_models import FRAMEWORK, read

RANK, RANKS = 1, 4
Model = torch.nn.Module

_WORST_FIRST = (WRONG, FAILED, WARNED, ALTERED, MATCH)
_AS_SAVED = "has the values that were saved, which the library's loader changes"


@dataclass(frozen=True)
class Saved:
    """One model, and the ways to load it. Each function takes the folder.

    Attributes:
        save: Builds the model, moves its weights off their initial values, and saves it. It may
            return that model.
        theirs: The library's loader.
        empty: Builds the model for `hyperinit.load`. It is called in a block.
        in_block: Whether the library's loader is also to work in a block.
        checkpoint: Where in the folder the weights for `hyperinit.load` are.
        output: What a loaded model computes, for libraries that keep state outside tensors.
    """

    save: Callable[[Path], Model | None]
    theirs: Callable[[Path], Model]
    empty: Callable[[Path], Model]
    in_block: bool = True
    checkpoint: str = ""
    output: Callable[[Model], torch.Tensor] | None = None


def moved(model: Model, only_trainable: bool = False) -> Model:
    """A tensor that is not loaded must not pass because its initial value is a constant."""
    tensors = {id(each): each for each in model.state_dict(keep_vars=True).values()}
    with torch.no_grad():
        for tensor in tensors.values():
            if tensor.is_floating_point() and (tensor.requires_grad or not only_trainable):
                tensor.nan_to_num_().add_(0.01 + torch.rand_like(tensor) / 10)
    return model


def compare(case: Saved, on_built: Callable[[], object] = list) -> Result:
    """The worst verdict of all the ways. ``on_built`` is called once the library has loaded it."""
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        folder = Path(name)
        theirs = cache(partial(_theirs, case, folder))
        try:
            torch.manual_seed(0)
            model = case.save(folder)
            saved = {} if model is None else FRAMEWORK.tensors(model)
            theirs(0)
        except Exception as error:
            return Result(UNBUILT, [cause_of(error)])
        on_built()
        ways = [_whole, _one_rank, *[_in_block] * case.in_block]
        results = [_verdict(way, case, folder, theirs, saved) for way in ways]
    results.sort(key=lambda result: _WORST_FIRST.index(result.verdict))
    return Result(results[0].verdict, [detail for result in results for detail in result.details])


def warm_up() -> None:
    """Import once, before forking, what every comparison would."""
    from zoo.pretrained.transformers_models import case

    compare(case("llama"))


def _theirs(case: Saved, folder: Path, seed: int) -> dict[str, Tensor]:
    torch.manual_seed(seed)
    with FRAMEWORK.plainly():
        model = case.theirs(folder)
    return _contents(case, model)


def _contents(case: Saved, model: Model) -> dict[str, Tensor]:
    found = dict(FRAMEWORK.tensors(model))
    found["(training)"] = read(torch.tensor(model.training), "mode")
    if case.output:
        with torch.no_grad():
            for weight in model.parameters():  # Mapped ones may be unaligned, and round otherwise.
                weight.data = weight.data.clone()
            found["(output)"] = read(case.output(model.eval()), "output")
    return found


def _whole(case: Saved, folder: Path) -> dict[str, Tensor]:
    with hyperinit.init_empty_weights(backend="torch"):
        model = case.empty(folder)
    hyperinit.load(model, folder / case.checkpoint, seed=0)
    return _contents(case, model)


def _one_rank(case: Saved, folder: Path) -> dict[str, Tensor]:
    with hyperinit.init_empty_weights(backend="torch"):
        model = case.empty(folder)
    with one_of_several_ranks():
        shard(model)
        hyperinit.load(model, folder / case.checkpoint, seed=0)
        return {
            name: read(tensor.to_local(), "shard")
            for name, tensor in model.named_parameters(remove_duplicate=False)
            if isinstance(tensor, DTensor)
        }


def _in_block(case: Saved, folder: Path) -> dict[str, Tensor]:
    with hyperinit.init_empty_weights(backend="torch"):
        model = case.theirs(folder)
    if not any(parameter.is_meta for parameter in model.parameters()):
        raise AssertionError("Nothing was deferred.")
    return _contents(case, hyperinit.materialize(model, seed=0))


@contextmanager
def one_of_several_ranks() -> Iterator[None]:
    """Loading does not communicate, so the other ranks need not exist."""
    dist.init_process_group("fake", store=FakeStore(), rank=RANK, world_size=RANKS)
    try:
        yield
    finally:
        dist.destroy_process_group()


def shard(model: Model) -> None:
    """FSDP2 takes no scalars and no integers."""
    left = {each for each in model.parameters() if not (each.ndim and each.is_floating_point())}
    fully_shard(model, ignored_params=left)


def _verdict(
    way: Callable[[Saved, Path], dict[str, Tensor]],
    case: Saved,
    folder: Path,
    theirs: Callable[[int], Mapping[str, Tensor]],
    saved: Mapping[str, Tensor],
) -> Result:
    label = way.__name__.strip("_").replace("_", " ")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", hyperinit.HyperinitWarning)
        try:
            ours = way(case, folder)
        except hyperinit.HyperinitError as error:
            return Result(WARNED, [f"{label}: {cause_of(error)}"])
        except Exception as error:
            return Result(FAILED, [f"{label}: {cause_of(error)}", traceback.format_exc(-8)])
    said = [str(each.message) for each in caught if each.category is hyperinit.HyperinitWarning]
    faults = dict(_faults(ours, theirs, saved, exactly=way is _in_block))
    wrong = [name for name, fault in faults.items() if fault != _AS_SAVED]
    silent = any(all(repr(name) not in message for message in said) for name in wrong)
    details = [f"{name} {fault}" for name, fault in faults.items()][:6] + said
    verdict = WRONG if silent else WARNED if said else ALTERED if faults else MATCH
    return Result(verdict, [f"{label}: {detail}"[:600] for detail in details])


def _faults(
    ours: Mapping[str, Tensor],
    theirs: Callable[[int], Mapping[str, Tensor]],
    saved: Mapping[str, Tensor],
    exactly: bool,
) -> Iterator[tuple[str, str]]:
    """``exactly`` is for the library's own loader, which also decides dtypes, ties and modes."""
    sharded = any(tensor.kind.startswith("shard") for tensor in ours.values())
    for name, expected in theirs(0).items():
        kind, tensor = expected.kind.split()[0], ours.get(name)
        if not (exactly or kind in ("parameter", "buffer", "output")) or expected.values is None:
            continue
        if tensor is None:
            if not sharded:
                yield name, "is missing"
            continue
        part = _part if sharded else np.asarray
        if not _same(tensor.values, part(expected.values)) and _is_repeatable(name, theirs):
            kept = not exactly and name in saved and _same(tensor.values, part(saved[name].values))
            yield name, _AS_SAVED if kept else "has other values"
        elif exactly and replace(tensor, values=0, identity=0) != replace(
            expected, values=0, identity=0
        ):
            yield name, f"is a {tensor.kind} of {tensor.dtype}, trainable: {tensor.trainable}"
    if exactly and _ties(ours) != _ties(theirs(0)):
        yield "(ties)", f"differ: {sorted(_ties(ours) ^ _ties(theirs(0)))[:2]}"


def _part(whole: np.ndarray) -> np.ndarray:
    rows = -(-len(whole) // RANKS)
    return whole[RANK * rows : (RANK + 1) * rows]


def _same(first: Any, second: np.ndarray) -> bool:
    if first is None or (first.shape != second.shape and (first.size or second.size)):
        return False
    return first.astype(second.dtype).tobytes() == second.tobytes()


def _is_repeatable(name: str, theirs: Callable[[int], Mapping[str, Tensor]]) -> bool:
    """The library draws what the files do not hold, or leaves it unwritten, which shows as NaN."""
    values = theirs(0)[name].values
    return not np.isnan(values).any() and _same(theirs(1)[name].values, values)


def _ties(tensors: Mapping[str, Tensor]) -> set[tuple[str, ...]]:
    names: dict[object, list[str]] = {}
    for name, tensor in tensors.items():
        if tensor.kind.startswith("parameter"):
            names.setdefault(tensor.identity, []).append(name)
    return {tuple(sorted(group)) for group in names.values() if group[1:]}

"""Compares defer-then-materialise with plain construction, for a model of any framework."""

from __future__ import annotations

import glob
import random
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import hyperinit
from hyperinit.core.filling.backend import TensorInfo
from hyperinit.core.recipes.kinds import is_portable
from hyperinit.plugins.choice import owner_of
from zoo import statistics
from zoo.cases import Case, Framework, Tensor

MATCH = "match"
WARNED = "clear error or warning"
WRONG = "silently wrong"
FAILED = "unclear failure"
UNBUILT = "does not build plainly"
ALTERED = "as saved, which the library alters"
VERDICTS = (MATCH, WARNED, WRONG, FAILED, UNBUILT)

# A few builds raise a suspicion cheaply. Only many fresh ones convict.
SUSPICION, CONVICTION = 1e-5, 1e-9
CONVICTING_BUILDS = 24

Build = Mapping[str, Tensor]


@dataclass
class Result:
    verdict: str
    details: list[str] = field(default_factory=list)
    bytes: int = 0  # of parameters
    replayed: dict[str, int] = field(default_factory=dict)  # the bytes that are not portable
    full_size: bool = False  # whether the bytes are those of the model before it was shrunk


def compare(framework: Framework, case: Case, on_built: Callable[[], object] = list) -> Result:
    """The verdict on one model. ``on_built`` is called once it has been built plainly."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", hyperinit.HyperinitWarning)
        try:
            plain = [plain_build(framework, case, seed) for seed in range(case.builds)]
        except Exception as error:
            return Result(UNBUILT, [cause_of(error)])
        on_built()
        try:
            first = deferred(framework, case.build, 0)
            result = count_bytes(first)
            ours = [framework.tensors(hyperinit.materialize(first, seed=0))]
            ours += [our_build(framework, case, seed) for seed in range(1, case.builds)]
            faults = _convicted(framework, case) if differences(plain, ours, SUSPICION) else {}
            faults = faults or _shard_faults(framework, case, ours[0], alike=bool(caught))
        except hyperinit.HyperinitError as error:
            return Result(WARNED, [cause_of(error)])
        except Exception as error:
            return Result(FAILED, [cause_of(error), traceback.format_exc(-8)])
    said = list(dict.fromkeys(str(warning.message) for warning in caught))
    if not any("never wrote" in message for message in said):
        faults = _unwritten_faults(plain[0], ours[0]) | faults
    # A warning excuses only the tensors that it names.
    silent = any(all(repr(name) not in message for message in said) for name in faults)
    result.verdict = WRONG if silent else WARNED if said else MATCH
    result.details = [f"{name}: {fault}" for name, fault in faults.items()][:12] + said
    return result


def plain_build(framework: Framework, case: Case, seed: int) -> Build:
    _seed(framework, 1000 + seed)
    with framework.plainly():
        model = case.build()
    return framework.tensors(model)


def deferred(framework: Framework, build: Callable[[], Any], seed: int) -> Any:
    """Every other build defers the buffers too."""
    _seed(framework, seed)
    with hyperinit.init_empty_weights(include_buffers=seed % 2 == 1, backend=framework.backend):
        return build()


def our_build(framework: Framework, case: Case, seed: int) -> Build:
    model = deferred(framework, case.build, seed)
    return framework.tensors(hyperinit.materialize(model, seed=seed))


def count_bytes(model: Any) -> Result:
    """A deferred model's bytes of parameters. One that is real already counts as replayed."""
    result = Result(MATCH)
    for info in {id(info.tensor): info for info in _describe(model)}.values():
        if info.kind == "parameter":
            size = int(np.prod(info.spec.shape)) * np.dtype(info.spec.dtype).itemsize
            result.bytes += size
            if size and not (info.recipe and is_portable(info.recipe)):
                result.replayed[info.name] = size
    return result


def differences(plain: Sequence[Build], ours: Sequence[Build], chance: float) -> dict[str, str]:
    """What is wrong with our builds, by the name of the tensor."""
    for build in ours:
        if faults := _structure_faults(plain[0], build):
            return faults
    faults, stacks = {}, {}
    for name in plain[0]:
        pair = _stacks([each[name].values for each in plain], [each[name].values for each in ours])
        if fault := statistics.fixed_fault(*pair) or statistics.distribution_fault(*pair, chance):
            faults[name] = fault
        stacks[name] = pair
    return faults or statistics.twin_faults(stacks)


def _convicted(framework: Framework, case: Case) -> dict[str, str]:
    seeds = range(100, 100 + CONVICTING_BUILDS)
    plain = [plain_build(framework, case, seed) for seed in seeds]
    return differences(plain, [our_build(framework, case, seed) for seed in seeds], CONVICTION)


def _structure_faults(plain: Build, ours: Build) -> dict[str, str]:
    faults = {name: "is missing" for name in plain if name not in ours}
    faults |= {name: "does not exist plainly" for name in ours if name not in plain}
    if faults:
        return faults
    expected, found = _structure(plain, plain), _structure(ours, plain)
    return {
        name: f"has {key} = {found[name][key]}, not {value}"
        for name in plain
        for key, value in reversed(expected[name].items())
        if found[name][key] != value
    }


def _structure(build: Build, order: Build) -> dict[str, dict[str, object]]:
    owners: dict[object, str] = {}
    return {
        name: {
            "deferred": tensor.values is None,
            "shape": np.shape(tensor.values),
            "dtype": tensor.dtype,
            "trainable": tensor.trainable,
            "kind": tensor.kind,
            "first name": owners.setdefault(tensor.identity, name),
        }
        for name, tensor in ((name, build[name]) for name in order)
    }


def _stacks(plain: Sequence[Any], ours: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Finite real numbers for both sides. What is NaN in every plain build was never written."""
    if plain[0] is None:
        return np.zeros((len(plain), 0)), np.zeros((len(ours), 0))
    both = np.stack([np.atleast_1d(values) for values in (*plain, *ours)])
    if both.dtype.kind == "c":
        both = np.stack([both.real, both.imag], axis=-1)
    if both.dtype not in (np.float32, np.float64):
        both = both.astype(np.float64)
    if not np.isfinite(both).all():
        both[:, np.isnan(both[: len(plain)]).all(axis=0)] = 0
        both = np.nan_to_num(both, nan=1e9, posinf=2e9, neginf=-2e9)
    return both[: len(plain)], both[len(plain) :]


def _unwritten_faults(plain: Build, ours: Build) -> dict[str, str]:
    def has_nan(tensor: Tensor | None) -> bool:
        return tensor is None or bool(np.any(tensor.values != tensor.values))

    unwritten = [name for name in plain if has_nan(plain[name]) and not has_nan(ours.get(name))]
    return dict.fromkeys(unwritten, "is never written plainly, and no warning said so")


def _shard_faults(framework: Framework, case: Case, whole: Build, alike: bool) -> dict[str, str]:
    """Split every tensor over two ranks, along varied dimensions, and join the shards.

    The ranks' global generators differ, unless a warning may have asked to seed them ``alike``.
    """
    shards, split = [], {}
    for rank in range(2):
        model = deferred(framework, case.build, 0 if alike else 2 * rank)
        infos = [info for info in _describe(model) if info.kind != "attribute" and info.spec.shape]
        dims = {id(info.tensor): n % len(info.spec.shape) for n, info in enumerate(infos)}
        rules = {glob.escape(info.name): hyperinit.Shard(dims[id(info.tensor)]) for info in infos}
        plan = hyperinit.ShardPlan(hyperinit.Mesh(tp=2), rules, rank=rank)
        shards.append(framework.tensors(hyperinit.materialize(model, seed=0, plan=plan)))
    for name, tensor in whole.items():
        first, second = (shard[name].values for shard in shards)
        if tensor.values is None:
            continue
        if first.shape == second.shape == tensor.values.shape:
            joined = [first, second]
        else:
            dim = int(np.argmax(np.not_equal(second.shape, tensor.values.shape)))
            joined = [np.concatenate([first, second], dim)]
        if any(each.tobytes() != tensor.values.tobytes() for each in joined):
            split[name] = "has shards that do not join into the whole"
    return split


def _describe(model: Any) -> list[TensorInfo]:
    return list(owner_of(model, "model").adapter().describe(model))


def _seed(framework: Framework, seed: int) -> None:
    framework.seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def cause_of(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:400]

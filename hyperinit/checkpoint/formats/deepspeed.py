"""DeepSpeed's ZeRO checkpoints: the weights in float32, as the ranks' optimizers hold them.

Each group of parameters is one flat vector. Stages 1 and 2 cut that vector among the ranks, and
stage 3 cuts each parameter, after padding it to a multiple of their number.
"""

from __future__ import annotations

import bisect
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from hyperinit.checkpoint.formats.interface import CheckpointFormat
from hyperinit.checkpoint.formats.pickles import Items, maker_of
from hyperinit.checkpoint.formats.ranks import has_merged_weights, require_ranks
from hyperinit.checkpoint.formats.torch_containers import read_saved
from hyperinit.checkpoint.formats.torch_tensors import Saved
from hyperinit.checkpoint.io.damage import damaged, parsing
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.stored.chunks import from_runs
from hyperinit.checkpoint.stored.tensors import StoredTensor, recipe_of, sizes
from hyperinit.core.dtypes import FLOAT32, is_floating
from hyperinit.core.errors import CheckpointError, CheckpointNotFoundError
from hyperinit.core.layout.boxes import Shape
from hyperinit.core.recipes.base import Recipe
from hyperinit.core.recipes.kinds import cast

_RANK_FILE = re.compile(r"(bf16_|)zero_pp_rank_(\d{1,6})_mp_rank_\d+_(optim|model)_states\.pt")
_MODEL_PARALLEL = re.compile(r".*mp_rank_0*[1-9]\d*_\w+\.pt|(layer|expert|expp_rank)_\d.*\.pt")
_KIND = "a file of DeepSpeed's"


class DeepSpeed(CheckpointFormat):
    name = "deepspeed"

    def recognizes(self, path: CheckpointPath) -> bool:
        if has_merged_weights(path.names()):
            return False
        return any(map(_RANK_FILE.fullmatch, _step_in(path).names()))

    def read(self, path: CheckpointPath) -> dict[str, StoredTensor]:
        folder = _step_in(path)
        if other := next(filter(_MODEL_PARALLEL.fullmatch, folder.names()), None):
            raise _not_only_zero(folder / other)
        optimizers = _optimizers(folder)
        if optimizers[0].cuts_parameters:
            prefixes = [f"zero_pp_rank_{rank}_" for rank in range(len(optimizers))]
        else:
            prefixes = [""]
        files = [_existing(folder, f"{prefix}mp_rank_00_model_states.pt") for prefix in prefixes]
        model = read_saved(files[0])
        with parsing(model.file, _KIND):
            if model.tree.get("ds_autoep_layers") or model.tree.get("autoep_layers"):
                raise _not_only_zero(model.file)
            weights = _weights(model, files[1:], optimizers)
        return {name: StoredTensor(_in_float32(each), "torch") for name, each in weights.items()}


def _step_in(folder: CheckpointPath) -> CheckpointPath:
    """The file ``latest`` names the folder of the last step."""
    if "latest" not in folder.names() or not (latest := folder / "latest").is_file():
        return folder
    tag = latest.head.decode("utf-8-sig", "replace").strip()
    return folder._child(tag) if tag in folder.names() else folder


def _not_only_zero(file: CheckpointPath) -> CheckpointError:
    return CheckpointError(
        f"{file} is from a run with tensor, pipeline or expert parallelism beside ZeRO, which "
        "hyperinit cannot join. Export whole weights with the program that trained it."
    )


def _existing(folder: CheckpointPath, name: str) -> CheckpointPath:
    if not (file := folder / name).is_file():
        raise CheckpointNotFoundError(f"{name} is missing from {folder}. Copy or download it.")
    return file


class _Optimizer:
    """What one rank's file says about the weights."""

    def __init__(self, file: CheckpointPath) -> None:
        saved = read_saved(file)
        with parsing(file, _KIND):
            state = saved.tree["optimizer_state_dict"]
            self.cuts_parameters = "fp32_flat_groups" in state
            key = "fp32_flat_groups" if self.cuts_parameters else "single_partition_of_fp32_groups"
            self.groups = [_flat(saved, each) for each in state[key]]
            counts = state["partition_count"]
            counts = set(counts) if isinstance(counts, Items) else {counts}
            if len(counts) > 1:
                raise _not_only_zero(file)
            [self.ranks] = sizes(file, list(counts))
            self.paddings = state.get("param_alignment_paddings")
        self.file = file


def _optimizers(folder: CheckpointPath) -> list[_Optimizer]:
    matches = [match for name in folder.names() if (match := _RANK_FILE.fullmatch(name))]
    files = sorted((int(match[2]), match[1], match[0]) for match in matches if match[3] == "optim")
    found = [_Optimizer(folder / name) for _, _, name in files]
    prefix = files[0][1] if files else ""
    require_ranks(
        folder,
        [rank for rank, _, _ in files],
        max([each.ranks for each in found] + [1]),
        f"{prefix}zero_pp_rank_{{}}_mp_rank_00_optim_states.pt".format,
    )
    for each in found:
        layouts = {(one.ranks, one.cuts_parameters, len(one.groups)) for one in (found[0], each)}
        if len(layouts) > 1:
            raise damaged(each.file, f"it is from another run than {found[0].file.name}")
    return found


class _Vector:
    """Flat tensors laid end to end."""

    def __init__(self, where: CheckpointPath, parts: Sequence[Recipe]) -> None:
        self._where, self._parts = where, parts
        self._starts = [0, *itertools.accumulate(part.shape[0] for part in parts)]
        self.taken = 0

    @property
    def left(self) -> int:
        return self._starts[-1] - self.taken

    def take(self, count: int) -> Iterator[Recipe]:
        """The runs that hold the next elements."""
        if count > self.left:
            raise damaged(self._where, "its ranks hold fewer values than its parameters have")
        stop = self.taken + count
        while self.taken < stop:
            index = bisect.bisect(self._starts, self.taken) - 1
            start, end = self._starts[index], min(self._starts[index + 1], stop)
            yield self._parts[index].window((range(self.taken - start, end - start),))
            self.taken = end

    def tensor(self, shape: Shape) -> Recipe:
        return from_runs(shape, self._parts[0].dtype, list(self.take(math.prod(shape))))

    def require_spent(self, padding: int = 0) -> None:
        if self.left > padding:
            raise damaged(self._where, "its ranks hold more values than its parameters have")


def _weights(
    model: Saved, other_models: Sequence[CheckpointPath], optimizers: Sequence[_Optimizer]
) -> dict[str, Recipe]:
    state, cut = model.tree, optimizers[0].cuts_parameters
    # In stage 3 the module's parameters are empty. In stage 1 only it has the frozen ones.
    buffers = set(state["buffer_names"])
    weights = {
        name: recipe_of(tensor)
        for name, value in state["module"].items()
        if (name in buffers or not cut) and (tensor := model.tensor_of(value)) is not None
    }
    if frozen := _shapes(model.file, state.get("frozen_param_shapes") or {}):
        ranks = [
            _frozen(saved) for saved in itertools.chain([model], map(read_saved, other_models))
        ]
        for name, shape in frozen.items():
            weights[name] = _Vector(model.file, [rank[name] for rank in ranks]).tensor(shape)
    groups = [_shapes(model.file, group) for group in state["param_shapes"].take()]
    weights.update(
        (_cut_parameters if cut else _cut_vectors)(model.file.parent, groups, optimizers)
    )
    shared = state.get("shared_params") or {}
    return weights | {name: weights[tied] for name, tied in dict(shared).items() if tied in weights}


def _cut_vectors(
    folder: CheckpointPath, groups: Sequence[dict[str, Shape]], optimizers: Sequence[_Optimizer]
) -> Iterator[tuple[str, Recipe]]:
    paddings = optimizers[0].paddings or [[0] * len(group) for group in groups]
    vectors = zip(*(optimizer.groups for optimizer in optimizers), strict=True)
    for group, parts, gaps in zip(groups, vectors, paddings, strict=True):
        vector = _Vector(folder, parts)
        for (name, shape), gap in zip(group.items(), gaps, strict=True):
            yield name, vector.tensor(shape)
            vector.taken += sizes(folder, [gap])[0]
        vector.require_spent(padding=2 * len(optimizers) - 1)


def _cut_parameters(
    folder: CheckpointPath, groups: Sequence[dict[str, Shape]], optimizers: Sequence[_Optimizer]
) -> Iterator[tuple[str, Recipe]]:
    ranks = [_Vector(folder, optimizer.groups) for optimizer in optimizers]
    for name, shape in itertools.chain.from_iterable(group.items() for group in groups):
        share = -(-math.prod(shape) // len(ranks))
        padded = [run for rank in ranks for run in rank.take(share)]
        yield name, _Vector(folder, padded or optimizers[0].groups).tensor(shape)
    for rank in ranks:
        rank.require_spent()


def _frozen(saved: Saved) -> dict[str, Recipe]:
    with parsing(saved.file, _KIND):
        return {name: _flat(saved, v) for name, v in saved.tree["frozen_param_fragments"].items()}


def _shapes(file: CheckpointPath, shapes: dict[str, Any]) -> dict[str, Shape]:
    """This empties the table, so that one that is referred to many times is worked through once."""
    found = {n: sizes(file, s.args[0] if maker_of(s, "torch") else s) for n, s in shapes.items()}
    shapes.clear()
    return found


def _flat(saved: Saved, value: Any) -> Recipe:
    if (tensor := saved.tensor_of(value)) is None:
        raise damaged(saved.file, "it has something else in place of its weights")
    return recipe_of(tensor).reshape((math.prod(tensor.shape),))


def _in_float32(recipe: Recipe) -> Recipe:
    """As ``zero_to_fp32.py`` gives buffers and frozen weights."""
    return cast(recipe, FLOAT32) if is_floating(recipe.dtype) else recipe

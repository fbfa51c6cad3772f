"""paddleformers' loading rules. They are statements for Paddle's AOA engine, which we ask."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from paddle.distributed.flex_checkpoint.aoa.aoa_engine import AOAEngine
from paddle.distributed.flex_checkpoint.dcp.sharded_weight import ShardedWeightDesc
from paddleformers.transformers.model_utils import PretrainedModel

from hyperinit.checkpoint.loading.library import Library
from hyperinit.checkpoint.stored.tensors import StoredTensor, recipe_of, saver_of
from hyperinit.core.dtypes import DType
from hyperinit.core.errors import MismatchError
from hyperinit.core.filling.backend import TensorInfo
from hyperinit.core.layout import boxes
from hyperinit.core.layout.boxes import Shape
from hyperinit.core.recipes.base import Mosaic, Piece
from hyperinit.libraries.common_rules import in_float32_modules, with_exceptions
from hyperinit.libraries.paddle_models import is_split_plainly, library_names, was_saved_in_shards


class PaddleFormers(Library):
    def owns(self, layer: Any) -> bool:
        return isinstance(layer, PretrainedModel)

    def to_model(
        self, model: Any, tensors: Mapping[str, StoredTensor], wanted: Mapping[str, TensorInfo]
    ) -> Mapping[str, StoredTensor | None]:
        """The statements are for files in Hugging Face's layout, and not for the model's own."""
        names = library_names(model, wanted)
        infos = {key: wanted[name] for key, name in names.items()}
        result = dict(tensors)
        if hasattr(model, "_gen_aoa_config") and not was_saved_in_shards(tensors):
            try:
                arranged = _arranged(model, tensors, infos)
            except (AssertionError, KeyError, ValueError) as error:
                _refuse_if_split(model, tensors, infos, error)
            else:
                gain = _fitting(arranged, infos) - _fitting(tensors, infos)
                by_paddle = all(saver_of(tensor) == "paddle" for tensor in tensors.values())
                result = arranged if gain > 0 or (gain == 0 and not by_paddle) else result
        return with_exceptions(model, {names.get(k, k): t for k, t in result.items()}, wanted)

    def _kept_in_float32(self, model: Any, names: Sequence[str], dtype: DType) -> Iterable[str]:
        return in_float32_modules(model, names, dtype)


def _fitting(tensors: Mapping[str, StoredTensor], infos: Mapping[str, TensorInfo]) -> int:
    return sum(key in infos and t.shape == infos[key].spec.shape for key, t in tensors.items())


def _refuse_if_split(
    model: Any, tensors: Mapping[str, StoredTensor], infos: Mapping[str, TensorInfo], error: object
) -> None:
    """Without the statements, a fused weight from PyTorch would be cut in the wrong places."""
    foreign = any(key in infos and saver_of(each) == "torch" for key, each in tensors.items())
    if foreign and model.config.tensor_model_parallel_size > 1:
        raise MismatchError(
            f"paddleformers' rules for {type(model).__name__} do not fit this checkpoint: {error} "
            "The model is unchanged."
        )


def _arranged(
    model: Any, tensors: Mapping[str, StoredTensor], infos: Mapping[str, TensorInfo]
) -> dict[str, StoredTensor]:
    ranks = model.config.tensor_model_parallel_size
    statements = [
        *type(model)._gen_aoa_config(model.config)["aoa_statements"],
        *(f"_ -> {key}" for key in infos if key not in tensors),  # It may stay without a source.
    ]
    engine = AOAEngine(
        {"aoa_statements": statements, "enable_traceback": False},
        {key: _shards(key, tensor.shape, 1) for key, tensor in tensors.items()},
        {
            key: _shards(key, info.spec.shape, ranks if is_split_plainly(info) else 1)
            for key, info in infos.items()
        },
    )
    made = {key: each for key, each in engine.output_vars.items() if each is not None}
    used = {part[0] for each in made.values() for part in each.slices}
    spent = used | engine.need_remove_input_vars
    return {key: tensor for key, tensor in tensors.items() if key not in spent} | {
        key: _assembled(each, tensors, infos[key].spec.shape) for key, each in made.items()
    }


def _shards(key: str, shape: Shape, count: int) -> list[Any]:
    """The engine takes the whole shape from these, and counts their distinct offsets."""
    return [ShardedWeightDesc(key, shape, shape, (rank,), "float32") for rank in range(count)]


def _assembled(made: Any, tensors: Mapping[str, StoredTensor], shape: Shape) -> StoredTensor:
    pieces = []
    for key, source, place, steps in made.slices:
        part = tensors[key][tuple(source)]
        for step in steps or ():
            if step.startswith("["):  # a permutation; other steps are casts
                part = part.transpose(ast.literal_eval(step))
        box = tuple(range(each.start, each.stop) for each in place)
        pieces.append(Piece(box, recipe_of(part), boxes.whole(part.shape)))
    if pieces[1:]:
        dtype = max((piece.recipe.dtype for piece in pieces), key=lambda each: each.itemsize)
        part = StoredTensor(Mosaic(tuple(made.shape), dtype, pieces))
    # Stacked experts are described to the engine as one matrix.
    stacked = len(shape) == 3 and part.shape == (shape[0] * shape[1], shape[2])
    return part.reshape(shape) if stacked else part

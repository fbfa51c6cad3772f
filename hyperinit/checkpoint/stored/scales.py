"""Pairs quantised tensors with their scales, where names, shapes and config leave no doubt."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.io.ranges import unreadable_in
from hyperinit.checkpoint.stored.config import config_in
from hyperinit.checkpoint.stored.dequantizing import MXFP4_BLOCK, Mxfp4, Scaled
from hyperinit.checkpoint.stored.tensors import (
    Scaling,
    StoredTensor,
    recipe_of,
    saver_of,
    scaling_of,
)
from hyperinit.core.dtypes import FLOAT32, is_float8, is_floating
from hyperinit.core.errors import CheckpointError
from hyperinit.core.filling.garbage import pausing_collection
from hyperinit.core.layout.boxes import Shape
from hyperinit.core.recipes.base import Recipe
from hyperinit.core.recipes.kinds import Unknown, unknown_in

Entry = TypeVar("Entry")

_A_SCALE = Scaling(None, ())
_DEQUANTISE = (
    "Dequantise it with the tool that made it, or build the model with its quantised layers."
)
_METHODS = ("fp8", "compressed-tensors", "fbgemm_fp8", "modelopt")
_QUANTISERS_OWN = re.compile(r".*(scale|zero_point|g_idx).*|SCB|absmax", re.IGNORECASE)
_OF_ACTIVATIONS = re.compile(r"(\w+_)?(input|output|activation|[qkv]|kv)_scale(_ub)?|scale_input")
_MXFP4 = re.compile(r"(?P<name>.+)(?P<separator>[._])blocks")


class _Doubt(Exception):
    """Why a tensor cannot be dequantised, and what to do if that is not the usual."""


def with_scales(
    entries: Mapping[str, Entry],
    folder: Callable[[], CheckpointPath | None],
    doubt: str | None = None,
) -> dict[str, Any]:
    """The entries, of which float8 tensors know their scales, and scales know what they are.

    ``folder`` is asked for the place of the config. ``doubt`` speaks against all of the scales.
    """
    tensors = {key: each for key, each in entries.items() if isinstance(each, StoredTensor)}
    float8 = set(filter(is_float8, {each.dtype for each in tensors.values()}))
    result: dict[str, Any] = dict(entries)
    quantised = [
        key
        for key, each in (tensors.items() if float8 else ())
        if each.dtype in float8 and not scaling_of(each) and not _is_quantisers_own(key)
    ]
    if not quantised:
        return result
    named = {key: [name for name in _scale_names(key) if name in tensors] for key in quantised}
    claimed = {name for names in named.values() for name in names}
    beside = _quantisers_own(key for key in tensors if key not in claimed and key not in named)
    scheme = _Scheme(folder)
    for key, own in named.items():
        tensor = tensors[key]
        near = [*beside.get(key.rpartition(".")[0], ()), *beside.get(key, ())]
        scales = own + [name for name in near if not _is_of_activations(name)]
        if not scales:
            continue
        try:
            if doubt:
                raise _Doubt(doubt)
            if scales[1:]:
                raise _Doubt(f"{scales[1]!r} belongs to it too, in a way that is not known")
            if not own:
                scheme.check_name(scales[0])
            values = scheme.scaled(recipe_of(tensor), recipe_of(tensors[scales[0]]))
        except _Doubt as cause:
            values = Unknown(tensor.shape, FLOAT32, _refusal(tensor, scales[0], *cause.args))
        else:
            for name in own + near:
                result[name] = _marked(tensors[name], _A_SCALE)
        result[key] = _marked(tensor, Scaling(values, tuple(scales)))
    return result


def with_scales_later(
    tensors: dict[str, StoredTensor], pair: Callable[[], Mapping[str, StoredTensor]]
) -> dict[str, StoredTensor]:
    """What ``pair`` would give. It is called once a scale matters, which it does not to a shape."""
    if not any(map(is_float8, {each.dtype for each in tensors.values()})):
        return tensors
    paired = functools.cache(pausing_collection(pair))
    return {key: _NotYetPaired(each, key, paired) for key, each in tensors.items()}


class _NotYetPaired(StoredTensor):
    __slots__ = ("_key", "_paired")

    def __init__(
        self, tensor: StoredTensor, key: str, paired: Callable[[], Mapping[str, StoredTensor]]
    ) -> None:
        self._recipe, self._saved_by = tensor._recipe, tensor._saved_by
        self._key, self._paired = key, paired

    @property
    def _scaling(self) -> Scaling | None:  # type: ignore[override]
        return scaling_of(self._paired()[self._key])

    def __reduce__(self) -> tuple[Any, ...]:
        return StoredTensor, (self._recipe, self._saved_by, self._scaling)


def _marked(tensor: StoredTensor, scaling: Scaling) -> StoredTensor:
    return StoredTensor(recipe_of(tensor), saver_of(tensor), scaling)


def _is_quantisers_own(key: str) -> bool:
    return _QUANTISERS_OWN.fullmatch(key.rpartition(".")[2]) is not None


def _is_of_activations(key: str) -> bool:
    return _OF_ACTIVATIONS.fullmatch(key.rpartition(".")[2]) is not None


def _quantisers_own(keys: Iterable[str]) -> dict[str, list[str]]:
    """Scales and their like, by the name of what they lie in."""
    found: dict[str, list[str]] = {}
    for key in filter(_is_quantisers_own, keys):
        found.setdefault(key.rpartition(".")[0], []).append(key)
    return found


def _scale_names(key: str) -> list[str]:
    """With each of these, and in spite of "inv", the weight is the stored value times the scale."""
    layer, dot, leaf = key.rpartition(".")
    return [f"{key}_scale_inv", f"{key}_scale", f"{layer}{dot}scale_{leaf}"]


def _refusal(tensor: StoredTensor, scale: str, doubt: str, advice: str = _DEQUANTISE) -> str:
    return f"is quantised: it is {tensor.dtype} beside {scale!r}, and {doubt}. {advice}"


def _settings(folder: CheckpointPath | None) -> Mapping[str, Any]:
    """The ``quantization_config`` beside the files."""
    try:
        config = config_in(folder)
    except CheckpointError as error:
        raise _Doubt("its config.json cannot be read", str(error)) from None
    holders = [config, *(each for each in config.values() if isinstance(each, dict))]
    settings: Any = next(filter(None, (each.get("quantization_config") for each in holders)), {})
    method = settings.get("quant_method", "fp8") if isinstance(settings, dict) else settings
    if method not in _METHODS or settings.get("transform_config"):
        raise _Doubt(f"the scheme in its config.json, {method!r}, is not a plain product with it")
    return dict(settings)


class _Scheme:
    """How one checkpoint's scales apply. Its config is read only if it has any."""

    def __init__(self, folder: Callable[[], CheckpointPath | None]) -> None:
        self._settings = functools.cache(lambda: _settings(folder()))
        self._blocks = functools.cache(self._find_blocks)  # Thousands of experts have one shape.

    def check_name(self, name: str) -> None:
        """For one that is not among `_scale_names`. A bare "scale" is a divisor in some tools."""
        if name.rpartition(".")[2] != "scale" or self._settings().get("quant_method") != "fp8":
            raise _Doubt("that name does not say how the scale is applied")

    def scaled(self, codes: Recipe, scale: Recipe) -> Recipe:
        if not is_floating(scale.dtype):
            raise _Doubt(f"a scale of {scale.dtype} has no one meaning")
        counts, block = self._blocks(codes.shape, scale.shape)
        scale = scale if scale.shape == counts else scale.reshape(counts)
        return Scaled(codes, scale, block, codes.shape)

    def _find_blocks(self, shape: Shape, scales: Shape) -> tuple[Shape, Shape]:
        """How many there are along each dimension, and their size."""
        settings, counts = self._settings(), () if math.prod(scales) == 1 else scales
        if len(counts) == 1 and counts[0] in shape[1:] and not _is_per_row(settings):
            raise _Doubt("its shape does not say whether it scales rows or columns")
        if len(counts) == 3 and counts[1] > 1 and settings.get("quant_method") == "fbgemm_fp8":
            raise _Doubt(
                "FBGEMM stores the scales of some experts' columns as if they were of rows"
            )
        counts = (*counts, *(1 for _ in shape[len(counts) :]))
        if (block := _block(shape, counts, stated := _stated_blocks(settings))) is None:
            if not stated and "weight_block_size" in settings:
                given = f"its config.json has {settings['weight_block_size']!r:.80}"
                raise _Doubt(f"{given} as weight_block_size", "Give a list of whole numbers there.")
            raise _Doubt(f"the shapes {shape} and {scales} do not tell which values share a scale")
        return counts, block


def _weight_schemes(settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """As compressed-tensors and Model Optimizer write them."""
    groups = settings.get("config_groups")
    schemes = (each.get("weights") for each in groups.values()) if isinstance(groups, dict) else ()
    return [scheme for scheme in schemes if isinstance(scheme, dict)]


def _is_per_row(settings: Mapping[str, Any]) -> bool:
    per_channel = any(each.get("strategy") == "channel" for each in _weight_schemes(settings))
    return per_channel or settings.get("quant_method") == "fbgemm_fp8"


def _stated_blocks(settings: Mapping[str, Any]) -> list[Shape]:
    stated = [each.get("block_structure") for each in _weight_schemes(settings)]
    lists = (
        each for each in (settings.get("weight_block_size"), *stated) if isinstance(each, list)
    )
    return [tuple(each) for each in lists if all(type(n) is int and n > 0 for n in each)]


def _block(shape: Shape, counts: Shape, stated: Sequence[Shape]) -> Shape | None:
    """The size of the blocks of which a tensor has ``counts`` along its dimensions."""
    if len(counts) != len(shape) or 0 in counts:
        return None
    sizes = list(zip(shape, counts, strict=True))
    for tail in stated:
        block = (*(1 for _ in shape[len(tail) :]), *tail)[: len(shape)]
        if all(-(-size // each) == count for (size, count), each in zip(sizes, block, strict=True)):
            return block
    if stated and any(1 < count < size for size, count in sizes):
        return None
    found = [_block_size(size, count) for size, count in sizes]
    return None if 0 in found else tuple(found)


def _block_size(size: int, count: int) -> int:
    """Blocks are equal, or a power of two with a short last one. 0 if both fit, or neither."""
    if count == 1:
        return max(size, 1)
    power = 1 << (-(-size // count) - 1).bit_length()
    fitting = {each for each in (size // count, power) if each and -(-size // each) == count}
    return fitting.pop() if len(fitting) == 1 else 0


def unpacked(entries: Mapping[str, Entry]) -> dict[str, Any]:
    """The entries, with MXFP4's blocks and scales joined under the name of their tensor."""
    result: dict[str, Any] = dict(entries)
    for key, blocks in entries.items():
        match = key.endswith("blocks") and _MXFP4.fullmatch(key)
        if not match or match["name"] in entries:
            continue
        scales = entries.get(partner := f"{match['name']}{match['separator']}scales")
        if (
            isinstance(blocks, StoredTensor)
            and isinstance(scales, StoredTensor)
            and blocks.dtype == "uint8"
            and scales.dtype.name in ("uint8", "float8_e8m0fnu")
            and len(scales.shape) >= 2
            and blocks.shape == (*scales.shape, MXFP4_BLOCK // 2)
        ):
            tensor = StoredTensor(Mxfp4(recipe_of(blocks), recipe_of(scales)), saver_of(blocks))
            # Under these names, transformers packs the transpose of each expert's matrix.
            packed_across = match["separator"] == "_" and len(tensor.shape) == 3
            result[match["name"]] = tensor.transpose(0, 2, 1) if packed_across else tensor
            del result[key], result[partner]
    return result


def dequantized(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Lazy float32 tensors in place of quantised ones, and no scales. Refuses what is in doubt."""
    result = {}
    for key, tensor in unpacked(tensors).items():
        scaling = scaling_of(tensor)
        if scaling is None:
            result[key] = tensor
        elif scaling.values is not None:
            if doubt := unknown_in(scaling.values):
                raise CheckpointError(f"{key!r} {doubt.reason}")
            result[key] = StoredTensor(scaling.values, saver_of(tensor))
    beside = _quantisers_own(result)
    for key, tensor in result.items():
        scales = beside.get(key) or beside.get(key.rpartition(".")[0])
        whole_numbers = tensor.dtype.kind in "iu" and tensor.dtype.itemsize < 8
        if scales and (whole_numbers or unreadable_in(recipe_of(tensor))):
            cause = "only float8 and MXFP4 can be dequantised"
            raise CheckpointError(f"{key!r} {_refusal(tensor, scales[0], cause)}")
    return result

"""Tells a cast that keeps a tensor's meaning from one that does not."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hyperinit.checkpoint.stored.scales import unpacked
from hyperinit.checkpoint.stored.tensors import StoredTensor, saver_of, scaling_of
from hyperinit.core.dtypes import DType, is_float8, is_floating
from hyperinit.core.filling.targets import Target

_log = logging.getLogger(__name__)


def dequantized_for(targets: Sequence[Target], entries: Mapping[str, Any]) -> dict[str, Any]:
    """The entries with their scales applied and left out, unless the model is quantised too."""
    endings = {_ending(name) for target in targets for name in target.names}
    packed = any(
        each.info.spec.dtype == "uint8" and each.name.endswith("blocks") for each in targets
    )
    result = dict(entries) if packed else unpacked(entries)
    stored = {key: entry for key, entry in result.items() if isinstance(entry, StoredTensor)}
    scalings = {key: scaling for key, each in stored.items() if (scaling := scaling_of(each))}
    scales = [key for key, scaling in scalings.items() if scaling.values is None]
    if any(is_float8(each.spec.dtype) for each in targets) or endings & {*map(_ending, scales)}:
        scalings = {}
    for key, (values, own_scales) in scalings.items():
        if values is None:
            del result[key]
        elif endings.isdisjoint(map(_ending, own_scales)):
            result[key] = StoredTensor(values, saver_of(stored[key]))
    if _log.isEnabledFor(logging.DEBUG) and (count := len(result.items() - entries.items())):
        _log.debug("%d stored tensors will be dequantised.", count)
    return result


def _ending(name: str) -> str:
    """Enough of a name to tell a quantiser's scale from a norm's, whatever its prefix."""
    leaf = name.rpartition(".")[2]
    return ".".join(name.split(".")[-2:]) if leaf == "scale" else leaf


def scales_among(keys: Iterable[str]) -> dict[str, str]:
    """The keys that look like a quantiser's scales, by the name of what they lie in."""
    parts = ((key, *key.rpartition(".")) for key in keys)
    return {
        parent: key
        for key, parent, _, leaf in parts
        if "scale" in leaf.lower() or leaf in ("SCB", "absmax")
    }


def scale_of(key: str, scales: dict[str, str]) -> str | None:
    return scales.get(key) or scales.get(key.rpartition(".")[0])


def refusal(stored: DType, wanted: DType, *, is_weight: bool, scale: str | None) -> str | None:
    """Why a stored tensor cannot fill the model's, in words that follow its name.

    ``scale`` is a key beside it that the model has no use for. Masks, positions and counters,
    which are no weights, are saved in all kinds of dtypes, and convert freely.
    """
    dequantise = "Dequantise the checkpoint, or build the model with its quantised layers."
    if scale and stored.itemsize == 1 and stored.kind != "b":
        return f"is quantised: it is {stored}, and the model does not take {scale!r}. {dequantise}"
    if stored.kind == "c" and wanted.kind != "c":
        return f"is {stored}, and the model's {wanted} would lose its imaginary part."
    if not is_weight or stored == wanted:
        return None
    # No quantiser writes 64 bits, while NumPy gives them to any whole number.
    if stored.kind in "iu" and stored.itemsize < 8 and is_floating(wanted):
        return f"is {stored}, so it is quantised and means nothing as {wanted}. {dequantise}"
    if wanted.kind in "iu" and stored.kind != "b" and (is_floating(stored) or wanted.itemsize == 1):
        return (
            f"is {stored}, and a cast to the model's {wanted} would not quantise it. Load it into "
            "a model that is not quantised, or convert it yourself."
        )
    return None

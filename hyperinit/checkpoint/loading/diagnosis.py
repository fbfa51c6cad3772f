"""Says what a mismatch looks like. A policy is advised only where it would hide no likely cause."""

from __future__ import annotations

import math
import re
import sys
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from hyperinit.checkpoint.loading.fitting import Entry
from hyperinit.checkpoint.loading.library import folder_of
from hyperinit.checkpoint.stored.config import config_in
from hyperinit.checkpoint.stored.tensors import StoredTensor
from hyperinit.core.errors import CheckpointError, listing
from hyperinit.core.filling.targets import Target
from hyperinit.core.layout.boxes import Shape

_QUANTISED = re.compile(r"qweight|\w+_packed|\w+_blocks|_packed_params|_weight_qdata|W_q")
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_SHOWN_PREFIXES = 4
_SIGNATURES = {  # what each library writes into config.json
    "paddleformers": "paddleformers_version",
    "paddlenlp": "paddlenlp_version",
    "diffusers": "_diffusers_version",
    "transformers": "transformers_version",
}


class Mismatch(NamedTuple):
    """A tensor that is stored in another shape, even once it is laid out as the model's."""

    target: Target
    key: str
    stored: Shape

    @property
    def factor(self) -> float | None:
        """How many times the model's is larger, if in one dimension and by a whole number."""
        shape = self.target.spec.shape
        if len(shape) != len(self.stored):
            return None
        differing = [pair for pair in zip(shape, self.stored, strict=True) if len(set(pair)) == 2]
        if len(differing) != 1 or 0 in differing[0] or max(differing[0]) % min(differing[0]):
            return None
        return differing[0][0] / differing[0][1]


def explain_shapes(mismatches: Sequence[Mismatch], matched: int) -> list[str]:
    """A line for each mismatch. ``matched`` counts the tensors that are stored at all."""
    layers: dict[float | None, set[str]] = {}
    for each in mismatches:
        layers.setdefault(each.factor, set()).add(_layer_of(each.target.name))
    widespread = len(set().union(*layers.values())) > 2 and 2 * len(mismatches) > matched
    lines, said = [], set()
    for each in mismatches:
        name, shape = each.target.info.name, each.target.spec.shape
        where = "" if each.key == name else f" (as {each.key!r})"
        line = (
            f"{name!r} has shape {shape} in the model, and {each.stored} in the checkpoint{where}."
        )
        recurs = len(layers[each.factor]) > 1 or len(mismatches) == matched
        cause = _shape_cause(each, recurs, widespread)
        lines.append(line if cause in said else f"{line} {cause}")
        said.add(cause)
    return lines


def _shape_cause(mismatch: Mismatch, recurs: bool, widespread: bool) -> str:
    shape, stored, factor = mismatch.target.spec.shape, mismatch.stored, mismatch.factor
    if len(shape) > 1 and stored == (*shape[:-2], shape[-1], shape[-2]):
        return (
            "It looks transposed. If another framework saved it, say which with saved_by=. If a "
            "layer stores [in, out], as GPT-2's Conv1D does, load a dictionary with its .T, and "
            "transpose the square weights of such layers too."
        )
    if math.prod(shape) == math.prod(stored):
        return (
            "It has as many values, so it looks laid out in another way. Load a dictionary in "
            "which its reshape or transpose gives the model's layout."
        )
    if factor and factor > 1 and recurs:
        return (
            f"It looks like one rank's file, with 1 of {factor:.0f} parts. Load the folder that "
            "holds all ranks' files, or join their tensors with hyperinit.concat."
        )
    if factor and recurs:
        return (
            f"The model looks like one rank's, with 1 of {1 / factor:.0f} parts. If so, pass a "
            "ShardPlan with local=True. If not, check the model's configuration."
        )
    if widespread:
        return "Most shapes differ, so the model looks configured for another size."
    if len(shape) != len(stored):
        return "If it is meant to differ, pass mismatched='init' to do without it."
    return "If it is meant to differ, pass mismatched='overlap' to load the common part, or 'init'."


def explain_lack(
    lacking: Sequence[Target],
    found: Collection[Target],
    unexpected: Sequence[str],
    entries: Mapping[str, Entry],
) -> str:
    """Why the checkpoint has no names for some tensors, when it has for those ``found``."""
    if packed := [key for key in unexpected if any(map(_QUANTISED.fullmatch, key.split(".")))]:
        return (
            f"It looks quantised: it has {listing(packed, 3)}. Dequantise it with the tool that "
            "made it, or build the model with its quantised layers."
        )
    spare = {key: each for key in unexpected if isinstance(each := entries[key], StoredTensor)}
    library = _absent_library(entries) if spare else ""
    if rename := _other_prefixes(lacking, spare):
        return f"It looks as if it has them under other prefixes: try rename={rename}.{library}"
    wanted, offered = _size(lacking), sum(math.prod(each.shape) for each in spare.values())
    alike = Counter(each.spec.shape for each in lacking) & Counter(t.shape for t in spare.values())
    if spare and (not found or 2 * alike.total() > len(lacking) or 0.9 <= offered / wanted <= 1.1):
        return (
            "It looks as if it has them under other names, or fused, split or stacked in another "
            "way. Pass rename=, or saved_by= if another framework saved it, or load a dictionary "
            f"that arranges the tensors of open_checkpoint.{library}"
        )
    kinds = {_NUMBER.sub("*", each.name) for each in found}
    more_layers = all(_NUMBER.sub("*", each.name) in kinds for each in lacking)
    if more_layers or wanted > _size(found):
        return (
            f"It holds {_size(found) / (_size(found) + wanted):.0%} of the model's values, so it "
            "looks like one rank's file, one of several shards, an adapter or a smaller model. "
            f"Load the folder that has all parts, or each in turn with missing='skip'.{library}"
        )
    layers = {layer for each in found for layer, _ in _splits(each.info.name)}
    new = dict.fromkeys((_pattern_for(each.info.name, layers) for each in lacking), "init")
    shown = new if len(new) <= _SHOWN_PREFIXES else "init"
    return f"If they are new in the model, pass missing={shown!r} to initialise them.{library}"


def _size(targets: Collection[Target]) -> int:
    return max(sum(math.prod(target.spec.shape) for target in targets), 1)


def _layer_of(name: str) -> str:
    return name.rpartition(".")[0] or name


def _pattern_for(name: str, stored_layers: Collection[str]) -> str:
    """For a tensor of a new layer, that layer's. For any other, its name in any numbered layer."""
    layer = name.rpartition(".")[0]
    return _NUMBER.sub("*", f"{layer}.*" if layer and layer not in stored_layers else name)


def _other_prefixes(lacking: Sequence[Target], spare: Mapping[str, StoredTensor]) -> dict[str, str]:
    """The few changes of prefix that would find most of the tensors, each in its own shape."""
    by_ending: dict[tuple[str, Shape], list[str]] = {}
    for key, tensor in spare.items():
        for prefix, ending in _splits(key):
            by_ending.setdefault((ending, tuple(sorted(tensor.shape))), []).append(prefix)
    finds: dict[tuple[str, str], set[Target]] = {}
    for target in lacking:
        for own, ending in _splits(target.info.name):
            # An ending that many keys share, such as "weight", says little and costs much.
            stored = by_ending.get((ending, tuple(sorted(target.spec.shape))), [])
            for prefix in stored if len(stored) <= _SHOWN_PREFIXES else ():
                finds.setdefault((own, prefix), set()).add(target)
    rename: dict[str, str] = {}
    left = set(lacking)
    while finds and len(rename) < _SHOWN_PREFIXES:
        own, prefix = max(finds, key=lambda pair: (len(finds[pair] & left), -len("".join(pair))))
        if not (explained := finds.pop((own, prefix)) & left):
            break
        if own not in rename and prefix not in rename.values():
            rename[own] = prefix
            left -= explained
    return rename if 2 * len(left) < len(lacking) else {}


def _splits(name: str) -> list[tuple[str, str]]:
    segments = name.split(".")
    return [(".".join(segments[:n]), ".".join(segments[n:])) for n in range(len(segments))]


def _absent_library(entries: Mapping[str, Entry]) -> str:
    """A sentence, if the files name a library that this process has not imported."""
    folder = folder_of(each for each in entries.values() if isinstance(each, StoredTensor))
    try:
        config = config_in(folder)
        savers = [name for name, key in _SIGNATURES.items() if key in config]
        savers += ["peft"] if folder and (folder / "adapter_config.json").is_file() else []
    except CheckpointError:
        return ""
    if not savers or any(name in sys.modules for name in savers):
        return ""
    return (
        f" {savers[0]} saved the files, and may arrange tensors in them in its own way. It is not "
        "installed or not imported here, so its rules were not applied."
    )

"""PEFT's loading rules: where the tensors of a saved adapter belong."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import peft
import torch
from peft.tuners.tuners_utils import BaseTuner

from hyperinit.checkpoint.io.ranges import files_of
from hyperinit.checkpoint.loading.library import Library, folder_of
from hyperinit.checkpoint.loading.prefixes import without_engines
from hyperinit.checkpoint.stored.config import config_in
from hyperinit.checkpoint.stored.tensors import StoredTensor, recipe_of
from hyperinit.core.dtypes import is_floating
from hyperinit.core.errors import CheckpointError, MismatchError, warn
from hyperinit.core.filling.backend import TensorInfo
from hyperinit.libraries.lazy_torch import (
    LazyTensor,
    NeedsValues,
    run_plainly,
    shape_only,
    stored_of,
)
from hyperinit.libraries.stand_ins import as_built, stand_in
from hyperinit.platforms.torch.arrays import as_tensor

_PROMPT = "prompt_embeddings"
_EMBEDDINGS = ("embedding.weight", "frozen_embedding", "trainable_embedding")
_BASE = "base_model."
_SAVED_UNDER = "base_model.model."
# Settings that change no tensor's name or shape: scales, and the seeds of what is not saved.
_GIVES_MEANING = re.compile(r"(alpha|alpha_pattern|rslora|scaling|seed|prng_key)$")


class Peft(Library):
    def owns(self, layer: Any) -> bool:
        """An adapter may also be injected into a model of any class."""
        wrappers = (peft.PeftModel, BaseTuner)
        return isinstance(layer, wrappers) or "peft_config" in getattr(layer, "__dict__", ())

    def to_model(
        self, model: Any, tensors: Mapping[str, StoredTensor], wanted: Mapping[str, TensorInfo]
    ) -> Mapping[str, StoredTensor | None]:
        adapter = _adapter_for(model, tensors)
        if adapter is None:
            return tensors
        if model.peft_config[adapter].is_prompt_learning:
            result = _prompt(tensors, wanted, adapter) if _PROMPT in tensors else {}
        else:
            result = _layers(model, tensors, wanted, adapter)
        optional = {*_copied(result or tensors, adapter)} & wanted.keys()  # A new head, say.
        if result:
            _warn_of_other_settings(model.peft_config[adapter], tensors, adapter)
            unsaved = wanted.keys() - _saved_by_peft(model, adapter, wanted)
            optional |= {name for name in unsaved if _may_stay(wanted[name])}
        return {**dict.fromkeys(optional), **(result or tensors)}


def _warn_of_other_settings(built: Any, tensors: Mapping[str, StoredTensor], adapter: str) -> None:
    try:
        saved = config_in(folder_of(tensors.values()), "adapter_config.json")
    except CheckpointError as error:
        warn(f"The adapter {adapter!r} cannot be compared with its saved configuration: {error}")
        return
    if getattr(built, "target_parameters", None) and not saved.get("target_parameters"):
        saved.pop("alpha_pattern", None)  # PEFT rewrites it for experts that are stacked now.
    settings = (name for name in saved if _GIVES_MEANING.search(name) and hasattr(built, name))
    differences = [
        f"{name}={getattr(built, name)!r} (saved: {saved[name]!r})"
        for name in settings
        if (getattr(built, name) or None) != (saved[name] or None)  # A pattern may be None or {}.
    ]
    if differences:
        warn(
            f"The adapter {adapter!r} was built with {', '.join(differences)}, so the loaded "
            "tensors act otherwise than they did in training. Build it from the configuration "
            "that was saved with them: peft.PeftConfig.from_pretrained(folder)."
        )


def _copied(names: Iterable[str], adapter: str) -> dict[str, str]:
    """The adapter's own copies, by the names of the tensors whose place they take."""
    copy = f".modules_to_save.{adapter}."
    return {n.replace(copy, ".").removeprefix(_BASE): n for n in names if copy in n}


def _may_stay(info: TensorInfo) -> bool:
    """What an adapter's file does not hold keeps its values, unless those are only random."""
    return info.recipe is None or info.recipe.external or not info.recipe.random


def _saved_by_peft(model: Any, adapter: str, wanted: Mapping[str, TensorInfo]) -> set[str]:
    """The names that a complete file of this adapter supplies."""
    if model.peft_config[adapter].is_prompt_learning:
        return set()
    names = {id(info.tensor): name for name, info in wanted.items()}
    state = {k: names[id(t)] for k, t in model.state_dict(keep_vars=True).items() if id(t) in names}
    shapes = {k: shape_only(wanted[n].spec.shape, wanted[n].spec.dtype) for k, n in state.items()}
    choose = partial(peft.get_peft_model_state_dict, model, save_embedding_layers=False)
    try:
        saved = set(map(id, run_plainly(partial(choose, adapter_name=adapter), shapes).values()))
    except (NotImplementedError, RuntimeError):  # The method looks at values when it saves.
        return {name for name in wanted if adapter in name.split(".")}
    return {name for key, name in state.items() if id(shapes[key]) in saved}


def _adapter_for(model: Any, tensors: Mapping[str, StoredTensor]) -> str | None:
    """PEFT saves an adapter without its name, and any but "default" in a folder of that name."""
    folder = folder_of(tensors.values())
    active = getattr(model, "active_adapter", None)
    choices = [folder and folder.name, "default", active, *model.peft_config]
    return next((n for n in choices if isinstance(n, str) and n in model.peft_config), None)


def _prompt(
    tensors: Mapping[str, StoredTensor], wanted: Mapping[str, TensorInfo], adapter: str
) -> dict[str, StoredTensor]:
    """The prompt's rows fill the encoder's embeddings in turn."""
    encoder, start = f"prompt_encoder.{adapter}.", 0
    places = {name.removeprefix(encoder): name for name in wanted}
    places |= {_BASE + name: copy for name, copy in _copied(wanted, adapter).items()}
    result = {places.get(key, key): tensor for key, tensor in tensors.items()}
    prompt = result.pop(_PROMPT)
    names = [encoder + leaf for leaf in _EMBEDDINGS if encoder + leaf in wanted]
    for name in names:
        end = start + wanted[name].spec.shape[0] if len(names) > 1 else None
        result[name], start = prompt[start:end], end or 0
    return result


def _layers(
    model: Any, tensors: Mapping[str, StoredTensor], wanted: Mapping[str, TensorInfo], adapter: str
) -> dict[str, StoredTensor]:
    """Empty unless the tensors are a saved adapter's."""
    # "lora_A", say: what holds one tensor or layer for each adapter.
    holders = {
        segments[segments.index(adapter) - 1]
        for segments in (name.split(".") for name in wanted)
        if adapter in segments
    } - {"modules_to_save"}
    own = {key for key in tensors if any(holder in key for holder in holders)}
    nameless = any(adapter not in key.split(".") for key in own)  # unlike in a model's own state
    if not (nameless or _is_adapters_file(tensors)):
        return {}
    here, elsewhere = _in_own_numbers(tensors, wanted)
    rule = partial(_as_peft_loads, model, adapter)
    try:
        # Integers are indices, which some methods keep outside their tensors.
        results = run_plainly(rule, _lazy_unless(here, lambda _, t: not is_floating(t.dtype)))
    except NeedsValues:
        results = run_plainly(
            rule, _lazy_unless(here, lambda key, _: key in own or key not in tensors)
        )

    names = {id(info.tensor): name for name, info in wanted.items()}
    state = _state_of(model, keep_vars=True)
    # PEFT saves an adapted vocabulary's tensors once more, under names that it then ignores.
    spare = {f"{key}.".replace(f".{adapter}.", ".")[:-1] for key in state} - state.keys()
    keys = {id(tensor): key for key, tensor in tensors.items()}
    for key, tensor in results.items():
        if key not in spare:
            stored = stored_of(tensor)
            elsewhere[names.get(id(state.get(key))) or keys.get(id(stored), key)] = stored
    return elsewhere


def _state_of(model: Any, **options: Any) -> dict[str, Any]:
    return {without_engines(key): each for key, each in model.state_dict(**options).items()}


def _is_adapters_file(tensors: Mapping[str, StoredTensor]) -> bool:
    """For the few methods whose keys do not tell: they never, or always, bear an adapter's name."""
    files = files_of(recipe_of(next(iter(tensors.values()))))
    under_a_wrapper = all(key.startswith(_BASE) for key in tensors)
    return under_a_wrapper and any(file.name.startswith("adapter_model.") for file in files)


def _lazy_unless(tensors: Mapping[str, StoredTensor], read: Any) -> dict[str, torch.Tensor]:
    def real(tensor: StoredTensor) -> torch.Tensor:
        return as_tensor(np.asarray(tensor))

    made = run_plainly(
        lambda _: {k: real(t) if read(k, t) else LazyTensor(t) for k, t in tensors.items()}, {}
    )
    return dict(made)


def _in_own_numbers(
    tensors: Mapping[str, StoredTensor], wanted: Mapping[str, TensorInfo]
) -> tuple[dict[str, StoredTensor], dict[str, StoredTensor]]:
    """The tensors under the layer numbers of a renumbered stage, and those of other stages."""
    moves = {}
    for name, info in wanted.items():
        whole = name.split(".")
        own = info.name.split(".")[-len(whole) :]
        is_alias = name.startswith(_SAVED_UNDER) or "base_layer" in whole
        if own != whole and not is_alias:
            end = 1 + max(
                n for n, pair in enumerate(zip(own, whole, strict=False)) if len({*pair}) > 1
            )
            moves[".".join([*whole[:end], ""])] = ".".join([*own[:end], ""])
    here, elsewhere = {}, {}
    for key, tensor in tensors.items():
        name = key.removeprefix(_SAVED_UNDER)
        if old := next(filter(name.startswith, moves), None):
            here[key.removesuffix(name) + moves[old] + name.removeprefix(old)] = tensor
        elif name.startswith(tuple(moves.values())):
            elsewhere[key] = tensor
        else:
            here[key] = tensor
    return here, elsewhere


def _as_peft_loads(
    model: Any, adapter: str, tensors: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Let PEFT load into a stand-in, which keeps what it is given."""
    given: dict[str, torch.Tensor] = {}
    changes: dict[str, Any] = {
        "load_state_dict": lambda state, **_: given.update(state),
        # PEFT would cut the tensors for a sharded model, and only reads the names otherwise.
        "named_parameters": lambda: ((name, None) for name, _ in model.named_parameters()),
        # It does not see through torch.compile.
        "state_dict": lambda **options: _state_of(model, **options),
        "named_modules": lambda *args, **kwargs: (
            (without_engines(name), layer) for name, layer in model.named_modules(*args, **kwargs)
        ),
        "resize_modules_by_rank_pattern": _refuse_other_ranks,
    }
    if isinstance(model, peft.PeftModel):
        changes["get_base_model"] = lambda: as_built(model.get_base_model())
    try:
        peft.set_peft_model_state_dict(stand_in(model, **changes), tensors, adapter)
    except MismatchError:
        raise
    except Exception as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise MismatchError(
            f"PEFT cannot load this checkpoint as the adapter {adapter!r}: {cause}. Build the "
            "adapter from the configuration that was saved with it. The model is unchanged."
        ) from error
    return given


def _refuse_other_ranks(*_: object) -> None:
    raise MismatchError(
        "This AdaLoRA adapter was pruned, and PEFT rebuilds its layers in other shapes while it "
        "loads. Load it with PeftModel.from_pretrained, which also works in a block."
    )

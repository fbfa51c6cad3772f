"""``from_pretrained`` in a meta block: it runs as always, but the files become recipes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import transformers
from transformers import modeling_utils
from transformers.utils import hub

from hyperinit.core.errors import warn
from hyperinit.libraries.transformers import files, for_version
from hyperinit.libraries.transformers.deferring import OptionNeedsValues, Wrapper
from hyperinit.platforms.torch.blocks import defers, suspended
from hyperinit.plugins import patched

_NEED_VALUES = ("device_map", "gguf_file", "state_dict", "from_tf", "from_flax")
_DEQUANTISED = ("fp8", "mxfp4")


def wrappers() -> list[tuple[Any, str, Wrapper]]:
    """Each of the library's functions that is wrapped, by its owner and its name."""
    return [
        (modeling_utils, "_get_resolved_checkpoint_files", files.searching),
        (modeling_utils, "get_checkpoint_shard_files", files.noting_the_index),
        (hub, "cached_files", files.without_downloads),
        (modeling_utils, "load_state_dict", files.by_headers),
        (modeling_utils, "get_hf_quantizer", _without_a_quantiser),
        (modeling_utils, "is_fsdp_enabled", _on_every_rank),
        *for_version("loader").wrappers(),
    ]


@contextmanager
def patches() -> Iterator[None]:
    try:
        needed = wrappers()
        known = all(hasattr(owner, name) for owner, name, _ in needed)
    except ImportError:
        known = False
    entry = modeling_utils.PreTrainedModel, "from_pretrained", functools.partial(_entry, known)
    with ExitStack() as stack:
        for owner, name, wrapper in [entry, *(needed if known else ())]:
            original = next(
                vars(o)[name] for o in getattr(owner, "__mro__", [owner]) if name in vars(o)
            )
            if isinstance(original, classmethod | staticmethod):
                stack.enter_context(
                    patched(owner, name, type(original)(wrapper(original.__func__)))
                )
            else:
                stack.enter_context(patched(owner, name, wrapper(original)))
        yield


def _entry(known: bool, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def from_pretrained(*args: Any, **kwargs: Any) -> Any:
        if defers():
            try:
                _check(known, kwargs)
                return original(*args, **kwargs)
            except OptionNeedsValues as need:
                cause = need.cause
            warn(
                f"from_pretrained loads the whole model now, although a block is open: {cause} "
                "needs the values. Call it outside the block if that is meant."
            )
        with suspended():
            return original(*args, **kwargs)

    return from_pretrained


def _check(known: bool, kwargs: Mapping[str, Any]) -> None:
    if not known:
        raise OptionNeedsValues(f"the loader of transformers {transformers.__version__}")
    for name in (*_NEED_VALUES, *for_version("loader").NEED_VALUES):
        if kwargs.get(name) is not None and kwargs[name] is not False:
            raise OptionNeedsValues(f"{name}=")
    if modeling_utils.is_deepspeed_zero3_enabled():
        raise OptionNeedsValues("DeepSpeed's ZeRO-3")


def _without_a_quantiser(original: Callable[..., Any]) -> Callable[..., Any]:
    """One that would only dequantise the files is dropped, since their recipes do that."""

    @functools.wraps(original)
    def choose(*args: Any, **kwargs: Any) -> Any:
        quantiser, config, *rest = original(*args, **kwargs)
        if quantiser is None or not defers():
            return quantiser, config, *rest
        settings = quantiser.quantization_config
        method = getattr(settings.quant_method, "value", settings.quant_method)
        if not (quantiser.pre_quantized and method in _DEQUANTISED and _dequantises(settings)):
            raise OptionNeedsValues(f"the quantiser ({method})")
        for part in (config, config.get_text_config(decoder=True)):
            vars(part).pop("quantization_config", None)
        return None, config, *rest

    return choose


def _dequantises(settings: Any) -> bool:
    return bool(getattr(settings, "dequantize", False))


def _on_every_rank(original: Callable[[], bool]) -> Callable[[], bool]:
    """Under accelerate's FSDP only one rank would load, and the others wait for a broadcast."""
    return lambda: not defers() and original()

"""Recognises model code that tests for the meta device, as in ``if not weight.is_meta: init()``.

Such code skips work that it takes for wasted, and that work is what we have to record. So a
condition in a model's constructor learns where the weight would have been. Any other use of the
answer (storing it, asserting it, passing it on) sees an ordinary meta tensor.
"""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from types import CodeType, FrameType

from torch import nn

_OTHER_USES = ("STORE_", "RETURN_", "POP_TOP", "JUMP_FORWARD", "LIST_APPEND", "FORMAT_")


def is_guard() -> bool:
    """Whether the code that is reading a tensor's device builds a model, and branches on it."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (_module(frame).startswith(__package__) or _is_mode(frame)):
        frame = frame.f_back
    # PyTorch's own tests, as in fully_shard, choose between kernels and need the truth.
    if frame is None or _module(frame).startswith("torch."):
        return False
    return _decides(frame.f_code, frame.f_lasti) and _builds_a_model(frame)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_mode(frame: FrameType) -> bool:
    return frame.f_code.co_name == "__torch_function__"


@functools.lru_cache(maxsize=1024)
def _decides(code: CodeType, offset: int) -> bool:
    """Whether the expression at ``offset`` ends in a branch, or in the likes of ``any(...)``."""
    rest = (each for each in dis.get_instructions(code) if each.offset > offset)
    for instruction, following in itertools.pairwise(rest):
        if "JUMP" in instruction.opname and "_IF_" in instruction.opname:
            return "ASSERTION" not in (following.opname + following.argrepr).upper()
        if instruction.opname.startswith(("YIELD_", *_OTHER_USES)):
            return instruction.opname.startswith("YIELD_")
    return False


def _builds_a_model(frame: FrameType | None) -> bool:
    """Whether a module's constructor, its ``apply`` or one of its initialisers is running."""
    while frame:
        code = frame.f_code
        named = code.co_name in ("apply", "reset_parameters") or "init" in code.co_name
        if named and code.co_argcount:
            owner = frame.f_locals.get(code.co_varnames[0])
            if issubclass(type(owner), nn.Module):
                return True
        frame = frame.f_back
    return False

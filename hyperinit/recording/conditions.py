"""Recognises model code that tests for deferral, as in ``if not weight.is_meta: init()``.

Such code skips work that it takes for wasted, and that work is what we have to record. So a
condition in a model's constructor gets the answer of plain construction, also through a local
variable or a helper function. Any other use (keeping the answer, asserting it) gets the truth.
"""

from __future__ import annotations

import dis
import functools
import sys
from types import CodeType, FrameType
from typing import Literal, TypeAlias

_Use: TypeAlias = Literal["branch", "assertion", "return", "yield", "other"]
_OTHER_USES = ("STORE_", "POP_TOP", "JUMP_FORWARD", "LIST_APPEND", "FORMAT_")


def is_guard(framework: str, layer_type: type) -> bool:
    """Whether the code that is asking about a tensor builds a model, and branches on the answer."""
    frame: FrameType | None = sys._getframe(1)
    while frame and _is_ours(frame):
        frame = frame.f_back
    in_generator = False
    # The framework's own tests, as in fully_shard, choose between kernels and need the truth.
    while frame and not _module(frame).startswith(f"{framework}."):
        use = _use(frame.f_code, frame.f_lasti)
        if use not in ("return", "yield"):
            # A generator feeds the likes of `any`, whose answer is a branch unless it is asserted.
            decides = use == "branch" or (in_generator and use != "assertion")
            return decides and builds_a_model(layer_type)
        frame, in_generator = frame.f_back, in_generator or use == "yield"
    return False


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_ours(frame: FrameType) -> bool:
    """Whether it only passes the question on, as adapters and PyTorch's function modes do."""
    is_adapter = _module(frame).startswith("hyperinit.platforms.")
    return is_adapter or frame.f_code.co_name == "__torch_function__"


@functools.lru_cache(maxsize=1024)
def _use(code: CodeType, offset: int) -> _Use:
    """What becomes of the value of the expression at ``offset``."""
    rest = [each for each in dis.get_instructions(code) if each.offset > offset]
    failure = next((e for e in rest if "ASSERTION" in (e.opname + _name(e)).upper()), None)
    if failure and _line(code, failure.offset) <= _line(code, offset):
        return "assertion"
    for number, instruction in enumerate(rest):
        name = instruction.opname
        if "JUMP" in name and "_IF_" in name:
            return "branch"
        if name.startswith(("RETURN_", "YIELD_")):
            return "return" if name.startswith("RETURN_") else "yield"
        if name.startswith("STORE_FAST"):  # Follow a local variable to where it is first used.
            variable = _variables(instruction)[0]
            loads = (e for e in rest[number:] if "LOAD_FAST" in e.opname and variable in _loaded(e))
            load = next(loads, None)
            return _use(code, load.offset) if load else "other"
        if name.startswith(_OTHER_USES):
            break
    return "other"


def _name(instruction: dis.Instruction) -> str:
    is_global = instruction.opname in ("LOAD_GLOBAL", "LOAD_COMMON_CONSTANT")
    return instruction.argrepr if is_global else ""


def _variables(instruction: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13, one instruction can store or load two."""
    names = instruction.argval
    return names if isinstance(names, tuple) else (names,)


def _loaded(instruction: dis.Instruction) -> tuple[str, ...]:
    return _variables(instruction)[instruction.opname.startswith("STORE_") :]


def _line(code: CodeType, offset: int) -> int:
    return next((line or 0 for start, end, line in code.co_lines() if start <= offset < end), 0)


def builds_a_model(layer_type: type) -> bool:
    """Whether a layer's constructor, its ``apply`` or one of its initialisers is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        code = frame.f_code
        named = code.co_name in ("apply", "reset_parameters") or "init" in code.co_name
        if named and code.co_argcount:
            owner = frame.f_locals.get(code.co_varnames[0])
            if issubclass(type(owner), layer_type):
                return True
        frame = frame.f_back
    return False

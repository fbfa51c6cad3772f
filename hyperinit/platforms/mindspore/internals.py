"""Every private name of MindSpore that the adapter relies on."""

from __future__ import annotations

import functools
import importlib
import inspect
import io
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from typing import Any

import mindspore
from mindspore import Parameter, Tensor
from mindspore._c_expression import TensorPy
from mindspore.common import initializer as _initializers
from mindspore.mint.nn.layer.normalization import _NormBase
from mindspore.nn.layer.normalization import _BatchNorm, _InstanceNorm
from mindspore.ops import auto_generate as _operators
from mindspore.ops.auto_generate import pyboost_inner_prim as _inner

from hyperinit.core.errors import warn
from hyperinit.plugins import patched

_primitives = importlib.import_module("mindspore.ops.primitive")
_seeds = importlib.import_module("mindspore.common.seed")  # A function hides its name.

fans = _initializers._calculate_fan_in_and_fan_out
fan = _initializers._calculate_correct_fan
gain = _initializers._calculate_gain

as_strided = _operators.as_strided
# mindspore.runtime.synchronize logs an error on the CPU, and its first call there does not wait.
synchronize = _primitives._pynative_executor.sync

BATCH_NORMS = (_BatchNorm, _NormBase)
INSTANCE_NORMS = (_InstanceNorm,)

# What a block replaces, as owner and name.
PARAMETER_ARGUMENTS = (Parameter, "_get_parameter_new_args")
SEEDING = (_seeds, "_reset_op_seed")  # `set_seed` calls it, however that was imported.
RUN_OPERATOR = (_primitives, "_run_op")
EMPTY = (importlib.import_module("mindspore.ops.functional_overload"), "_empty_instance")
empty = getattr(*EMPTY)
# The operators behind ``mint`` that are handed a generator's state, by name.
SEEDED_OPERATORS = {
    name: kind
    for name, kind in vars(_operators).items()
    if isinstance(kind, type)
    and issubclass(kind, mindspore.ops.Primitive)
    and {"seed", "offset"} <= set(kind.__call__.__code__.co_varnames)
}
# In 2.9, these look for the hook in a tuple of tensors, but not in a list.
LIST_OPERATORS = [
    *(_operators.Concat, _operators.StackExt, _operators.Meshgrid),
    *map(type, (_inner.concat_impl, _inner.stack_ext_impl, _inner.meshgrid_impl)),
]
# The tensor methods that are written in C++. They look for the hook on ``self`` alone.
NATIVE_METHODS = [
    name
    for name, method in vars(TensorPy).items()
    if inspect.ismethoddescriptor(method)
    and not isinstance(method, staticmethod)
    and name not in vars(Tensor)
    and re.fullmatch(r"[a-z].*|__(?!init|repr|str|.etstate).*", name)
    and name != "assign_value_cpp"
]
# These draw their weights from NumPy, which they know as ``np``.
RECURRENT_MODULES = [
    importlib.import_module(f"mindspore.nn.layer.{name}") for name in ("rnns", "rnn_cells")
]

HOOK_HIDES_ERRORS = mindspore.__version__.startswith("2.9.")  # behind "Python fallback failed"

_WRAPPER_MODULES = ("mindspore.nn.wrap.", "mindspore.parallel.", "mindspore.train.amp")
_WRAPPED = ("network", "_network", "_backbone")
TABLES = ("_params", "_buffers", "_cells")
_NOT_ATTRIBUTES = {*TABLES, "_params_list", "_primitives"}


class TensorHooks:
    """Leads MindSpore's private ways into a tensor to methods that a subclass defines.

    An operator that is given a tensor with ``__fallback__`` calls that instead of running.
    """

    __slots__ = ()

    def __fallback__(self: Any, function: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._hyperinit_operate(function.name, function, args, kwargs or {})
        except Exception as error:
            if HOOK_HIDES_ERRORS:
                warn(f"MindSpore's next error has this cause: {error}")
            raise

    def _item(self: Any) -> Any:
        return self._hyperinit_values().item()

    def _tolist(self: Any) -> Any:
        return self._hyperinit_values().tolist()

    def assign_value_cpp(self: Any, value: Any) -> None:
        self.assign_value(value)

    def _update_data(self: Any, value: Any) -> None:
        self.assign_value(value)


@functools.cache
def operators_call_the_hook() -> bool:
    """It starts MindSpore's runtime, so it must wait until the user has chosen a device."""

    class Decoy(TensorHooks, Tensor):
        def _hyperinit_operate(self, *args: Any) -> Any:
            return self

    decoy = Tensor(0.0)
    decoy.__class__ = Decoy
    # With NumPy 2, MindSpore's first look at a number fails, and that operator misses the hook.
    with suppress(RuntimeError, SystemError), redirect_stderr(io.StringIO()):
        mindspore.ops.mul(decoy, 2)
    return mindspore.ops.mul(decoy, 2) is decoy


def is_asked_by_compiler() -> bool:
    """Whether the calling property is being read by ``jit``."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith("mindspore.graph.")


def set_memory(tensor: Any, source: Any) -> None:
    """Give a tensor another's shape, dtype and memory, past every override."""
    TensorPy.assign_value_cpp(tensor, source)


def fill_method(initializer: type) -> tuple[Any, Any]:
    """The code that decides what an ``Initializer`` class writes."""
    return initializer.__call__, initializer._initialize  # type: ignore[attr-defined]


def parameters(cell: Any) -> Mapping[str, Any]:
    """A cell's own parameters, with the ties that its public methods leave out."""
    return vars(cell).get("_params") or {}


def buffers(cell: Any) -> Mapping[str, Any]:
    return vars(cell).get("_buffers") or {}


def children(cell: Any) -> Mapping[str, Any]:
    return vars(cell).get("_cells") or {}


def operators(cell: Any) -> Iterable[Any]:
    return (vars(cell).get("_primitives") or {}).values()


def attributes(cell: Any) -> list[tuple[str, Any]]:
    """All else that a cell holds, less what cannot hold a tensor."""
    return [
        (name, value)
        for name, value in vars(cell).items()
        if value is not None
        and not isinstance(value, int | str | mindspore.ops.Primitive)
        and name not in _NOT_ATTRIBUTES
    ]


def is_persistent(cell: Any, buffer: str) -> bool:
    return buffer not in cell._non_persistent_buffers_set


def is_wrapped(layer: Any, child: str) -> bool:
    """Whether a child is the model inside one of MindSpore's wrappers."""
    return child in _WRAPPED and any(
        base.__module__.startswith(_WRAPPER_MODULES) for base in type(layer).__mro__
    )


def dtype_with_id(number: int) -> Any:
    """Operators pass a dtype as its number."""
    from mindspore._c_expression.typing import type_id_to_type

    return type_id_to_type(number)


def has_effect(primitive: Any, kind: str) -> bool:
    """``"mem"`` is for writing to an argument, ``"hidden"`` for using a generator."""
    return bool(primitive.attrs.get(f"side_effect_{kind}"))


def without_seed(
    name: str, primitive: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Sequence[Any], bool]:
    """A random operator's other arguments, and whether the model's code chose its seed."""
    if name in SEEDED_OPERATORS:
        call = inspect.signature(SEEDED_OPERATORS[name].__call__).bind(None, *args, **kwargs)
        call.apply_defaults()
        unwanted = ("self", "seed", "offset", "device")
        operands = [value for key, value in call.arguments.items() if key not in unwanted]
        return operands, int(call.arguments["seed"]) != mindspore.initial_seed()
    first, second = primitive.attrs["seed"], primitive.attrs.get("seed2", -1)
    # After set_seed, a call without a seed gets the next of a sequence that starts from 0.
    step = _seeds.keyConstant[0] ^ _seeds.keyConstant[2]
    following = (seed for (_, start), seed in _seeds._KERNEL_SEED.items() if start == 0)
    automatic = {_seeds._truncate_seed(seed - step) for seed in following}
    return args, max(first, second) > 0 and second not in automatic


def has_layout_hooks(tensor: Any) -> bool:
    """Whether another library already takes this tensor's operators over."""
    return hasattr(tensor, "__fallback__") and not isinstance(tensor, TensorHooks)


@contextmanager
def operator_seeds(seed: int) -> Iterator[None]:
    """Seed MindSpore's random operators for a while. ``set_seed`` could not be undone."""
    generator = mindspore.default_generator
    state = Tensor(generator.get_state().asnumpy().copy())
    with patched(_seeds, "_GLOBAL_SEED", seed), patched(_seeds, "_KERNEL_SEED", {}):
        try:
            generator.manual_seed(seed)
            yield
        finally:
            generator.set_state(state)

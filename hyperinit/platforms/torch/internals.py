"""Every use of PyTorch's private names."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch, _pytree
from torch.utils._device import DeviceContext

from hyperinit.plugins import RecipeError

tree_map_only = _pytree.tree_map_only
without_dispatch_modes = _python_dispatch._disable_current_modes
without_torch_functions = torch._C.DisableTorchFunction
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
_without_dispatch = torch._C._DisableTorchDispatch
default_device_type = torch._C._get_default_device  # as `set_default_tensor_type` has left it
without_autocast = torch._C._DisableAutocast

TO_COPY, UNSAFE_VIEW = torch.ops.aten._to_copy.default, torch.ops.aten._unsafe_view.default

CONVERTER = "_apply"  # the method of Module through which to(), half() and to_empty() all go
STATE_LOADER = "_load_from_state_dict"
META_UNPICKLER = "_rebuild_meta_tensor_no_storage"
TYPED_WRITER = "_setitem"  # the method of TypedStorage behind fill_ and assignment
TRUNCATED_NORMAL = "_no_grad_trunc_normal_"  # in torch.nn.init
TABLES = ("_parameters", "_buffers", "_modules")
DCP_ALLOCATORS = ("dtensor_func", "tensor_func")  # They replace a state's meta tensors by new ones.
PLAIN_CLASS = "_hyperinit_plain_class"  # on the class of a guarded tensor
MEANT_CLASS = "_hyperinit_meant_class"  # on a guarded tensor that `Parameter` has returned
_ORDINARY = (torch.nn.Parameter, torch.Tensor)


class unrecorded:
    """Runs operators on plain tensors directly, past every mode."""

    __slots__ = ("_dispatch", "_functions")

    def __enter__(self) -> None:
        self._dispatch, self._functions = _without_dispatch(), without_torch_functions()
        self._dispatch.__enter__()
        self._functions.__enter__()

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self._functions.__exit__(kind, error, trace)
        self._dispatch.__exit__(kind, error, trace)


class DispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The wrapper that skips it would import torch._dynamo, which takes seconds.

    @contextmanager
    def on_this_thread(self) -> Iterator[None]:
        """``with mode`` also sets global flags, which overlapping threads leave set."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)


def device_context(caller: FrameType | None = None) -> TorchFunctionMode | None:
    """The innermost ``with torch.device(...)``, or else the default device's.

    A function mode passes its ``caller``: the modes above it have left the stack to call it.
    """
    found = None
    while caller is not None and caller.f_code.co_name == "__torch_function__":
        if caller.f_code is DeviceContext.__torch_function__.__code__:
            found = caller.f_locals["self"]
        caller = caller.f_back
    depth = 0 if found else torch._C._len_torch_function_stack()
    while depth:
        depth -= 1
        if isinstance(mode := torch._C._get_function_stack_at(depth), DeviceContext):
            return mode
    return found


def has_other_modes() -> bool:
    """Whether anything but the recorder would see a call that our function mode passes on."""
    return bool(torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack() != 1)


def caller(names: str | tuple[str, ...], package: str, depth: int = 1) -> FrameType | None:
    """The frame of a package's named function, if that has called the function that asks."""
    frame: FrameType | None = sys._getframe(2)
    wanted = (names,) if type(names) is str else names
    while frame and depth:
        if frame.f_code.co_name in wanted and frame.f_globals["__name__"].startswith(package):
            return frame
        frame, depth = frame.f_back, depth - 1
    return None


def composite(operator: Any) -> Callable[..., Any] | None:
    """The implementation of an operator that is only made of others."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key):
        return functools.partial(operator._op_dk, key)
    return None


def schema_of(operator: Any) -> Any:
    return operator._schema


def is_own_generator(generator: torch.Generator | None) -> bool:
    """Whether it is not the default one, for which the dispatcher may hand over a new object."""
    return generator is not None and generator._cdata != torch.default_generator._cdata


def own_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """Unlike ``named_parameters``, with ties, and for a module whose constructor still runs."""
    return module.__dict__.get("_parameters", {})  # type: ignore[no-any-return]


def own_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module.__dict__.get("_buffers", {})  # type: ignore[no-any-return]


def own_children(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    if not (children := module.__dict__.get("_modules")):
        return {}
    # Lightning's wrapper holds its model twice.
    twice = "_original_module" if "_forward_module" in children else None
    return {name: child for name, child in children.items() if child is not None and name != twice}


def is_persistent(module: torch.nn.Module, name: str) -> bool:
    return name in own_parameters(module) or (
        name in own_buffers(module)
        and name not in vars(module).get("_non_persistent_buffers_set", ())
    )


def version_of(tensor: torch.Tensor) -> int:
    """How many in-place writes the tensor and its views have had."""
    return 0 if tensor.is_inference() else tensor._version


def is_view(tensor: torch.Tensor) -> bool:
    return bool(tensor._is_view())


def become(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Give ``tensor`` the memory of a fresh ``other``. Its attributes and hooks stay.

    ``torch.utils.swap_tensors`` drops those, and refuses while a view or weak reference lives.
    """
    restore_class(tensor)
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    other.requires_grad = tensor.requires_grad and tensor.is_leaf
    torch._C._swap_tensor_impl(tensor, other)
    if hooks[0] is not None:
        tensor._backward_hooks = hooks[0]
    if hooks[1] is not None:
        tensor._post_accumulate_grad_hooks = hooks[1]


def plain_class(tensor: torch.Tensor) -> type:
    """The class that a tensor had before it was guarded."""
    plain: type = getattr(tensor, PLAIN_CLASS, type(tensor))
    return plain


def restore_class(tensor: torch.Tensor) -> None:
    if plain := getattr(tensor, PLAIN_CLASS, None):
        attributes = tensor.__dict__
        tensor.__class__ = attributes.pop(MEANT_CLASS, plain)
        if "_is_param" in attributes and issubclass(type(tensor), torch.nn.Parameter):
            del attributes["_is_param"]


def may_be_subclassed(kind: Any) -> bool:
    """Other classes pass themselves on to the results of operators."""
    return kind is torch.Tensor or kind.__torch_function__ is torch._C._disabled_torch_function_impl


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether it is a plain or guarded tensor or parameter, and so of no engine's or wrapper's."""
    return getattr(tensor, PLAIN_CLASS, type(tensor)) in _ORDINARY


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that runs its own operators, and so has no plain storage."""
    return type(tensor).__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def is_dtensor(tensor: object) -> bool:
    if not hasattr(tensor, "to_local"):
        return False
    api = sys.modules.get("torch.distributed.tensor._api")  # Importing it takes a second.
    return isinstance(tensor, getattr(api, "DTensor", ())) or is_hyper_dtensor(tensor)


def is_hyper_dtensor(tensor: object) -> bool:
    """Whether it is hyper-parallel's DTensor, whose module moves from version to version."""
    return hasattr(tensor, "to_local") and hasattr(type(tensor), "local_shape")


def local_wrapper(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's local tensor, which may be of a wrapper subclass. Any other as it is."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that has this rank's values: inside a DTensor, and a transparent wrapper."""
    return tensor if is_ordinary(tensor) else unwrapped(local_wrapper(tensor))


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The one tensor inside a wrapper that is just like it, as for torchao's float8 all-gather."""
    if not hasattr(tensor, "__tensor_flatten__") or is_dtensor(tensor):
        return tensor
    inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    alike = len(inner) == 1 and (inner[0].shape, inner[0].dtype) == (tensor.shape, tensor.dtype)
    return inner[0] if alike else tensor


def rewrapped(wrapper: torch.Tensor, inner: torch.Tensor) -> torch.Tensor:
    """``inner`` in a new wrapper like the given one, if that is one."""
    if not is_wrapper(wrapper):
        return inner
    [name], context = wrapper.__tensor_flatten__()
    return wrapper.__tensor_unflatten__({name: inner}, context, inner.shape, inner.stride())


def wrapper_like(kind: type, like: torch.Tensor, device: torch.device) -> Any:
    """A tensor of a wrapper subclass, with the shape, strides and dtype of another."""
    return torch.Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )


def become_dtensor(tensor: torch.Tensor, local: torch.Tensor) -> None:
    """Give a DTensor a new local tensor, of any dtype and on any device."""
    spec, local = tensor._spec, rewrapped(tensor._local_tensor, local)
    if local.dtype != spec.tensor_meta.dtype:
        spec = dataclasses.replace(spec, tensor_meta=spec.tensor_meta._replace(dtype=local.dtype))
    fresh = sys.modules["torch.distributed.tensor._api"].DTensor(local, spec, requires_grad=False)
    tensor._local_tensor, tensor._spec = local, spec
    become(tensor, fresh)


def split_factor(placement: object) -> int | None:
    """Into how many parts a shard's dimension was split before it; ``None`` if it is no shard."""
    from torch.distributed.tensor.placement_types import Shard, _StridedShard

    if isinstance(placement, _StridedShard):
        return int(placement.split_factor)
    return 1 if isinstance(placement, Shard) else None


def is_offloaded(module: torch.nn.Module) -> bool:
    """Whether accelerate keeps a module's tensors elsewhere, and meta tensors in their place."""
    if (hook := module.__dict__.get("_hf_hook")) is None:
        return False
    return any(getattr(each, "offload", False) for each in getattr(hook, "hooks", [hook]))


def refuse_zero_init() -> None:
    """DeepSpeed's context takes each new parameter's values away, and broadcasts them."""
    context = sys.modules.get("deepspeed.runtime.zero.partition_parameters")
    if getattr(context, "zero_init_context", 0):
        raise RecipeError(
            "A model cannot be deferred inside DeepSpeed's zero.Init, which keeps its values "
            "elsewhere. Build and fill it outside, and then call deepspeed.initialize."
        )


def is_megatron_shard(module: torch.nn.Module, tensor: torch.Tensor) -> bool:
    """Whether Megatron-Core has marked the tensor as one of several parts."""
    if not getattr(tensor, "tensor_model_parallel", False):
        return False
    group = vars(module).get("tp_group")
    return bool((group.size() if group else vars(module).get("tp_size", 2)) > 1)


def is_faking() -> bool:
    """Whether PyTorch is working out shapes on fake tensors, as DTensor and the compiler do."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


NORMS = {
    torch.nn.modules.batchnorm._BatchNorm: "batch_norm",
    torch.nn.modules.instancenorm._InstanceNorm: "instance_norm",
}

# The children that wrappers hold their modules under, whatever the wrapper's class.
WRAPPED_CHILDREN = {
    "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module",
}  # fmt: skip

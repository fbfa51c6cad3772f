"""An accelerator called "npu" for PyTorch, made of the CPU's kernels and the host's memory.

Like CUDA, it refuses operators that mix it with CPU tensors of one or more dimensions. It cannot
be removed from a process again.
"""

import functools
import warnings

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE_TYPE = "npu"
_CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_CROSSING = {"copy_", "_copy_from", "index", "index_put_", "_index_put_impl_"}
# PyTorch builds these from others in a way that needs a real device.
_ALSO_DIRECT = {
    *("_copy_from", "arange", "arange.start", "arange.start_step", "convolution", "embedding"),
    *("eye", "eye.m", "linspace", "randperm", "repeat"),
}
_kept = []  # The device's storages only borrow their memory, and libraries must stay alive.


class _DeviceModule(backend_registration._DummyBackendModule):
    Stream, Event = torch.cpu.Stream, torch.cpu.Event
    current_stream = staticmethod(torch.cpu.current_stream)
    stream = staticmethod(torch.cpu.stream)
    synchronize = staticmethod(torch.cpu.synchronize)

    def set_device(self, device):
        pass

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


def _same_memory(tensor, empty):
    storage = tensor.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), empty.device, storage.nbytes()
    )
    _kept.append(tensor)
    view = (borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())
    return torch.ops.aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNELS, empty, *view)


def _run_on_host(operator, *args, **kwargs):
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        name = operator.overloadpacket.__name__
        if operator.is_view or name == "set_":
            return operator.redispatch(_CPU_KERNELS, *args, **kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if name not in _CROSSING and any(each.is_cpu and each.ndim for each in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device ({operator})")
        originals = {}

        def to_host(tensor):
            twin = tensor
            if tensor.device.type == DEVICE_TYPE:
                twin = _same_memory(tensor, torch.empty(0, dtype=tensor.dtype, device="cpu"))
            originals[id(twin)] = tensor
            return twin

        def to_device(tensor):
            if id(tensor) in originals:
                return originals[id(tensor)]
            return _same_memory(tensor, torch._C._acc.create_empty_tensor((0,), tensor.dtype))

        args, kwargs = tree_map_only(torch.Tensor, to_host, (args, kwargs))
        if kwargs.get("device") is not None:
            kwargs["device"] = torch.device("cpu")
        result = args[1].copy_(args[0]) if name == "_copy_from" else operator(*args, **kwargs)
        return tree_map_only(torch.Tensor, to_device, result)


def _clone_storage(storage, plain=torch.UntypedStorage.clone):
    """The device has no allocator, which PyTorch's own method would ask for."""
    if storage.device.type != DEVICE_TYPE:
        return plain(storage)
    flat = torch.empty(0, dtype=torch.uint8, device=storage.device)
    return flat.set_(storage, 0, (storage.nbytes(),), (1,)).clone().untyped_storage()


@functools.cache
def install():
    backend_registration._setup_privateuseone_for_python_backend(DEVICE_TYPE, _DeviceModule())
    torch.UntypedStorage.clone = _clone_storage
    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _kept.extend([others, aten])
    others.fallback(_run_on_host, "PrivateUse1")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        is_direct = has_kernel(qualified, "CPU")
        is_direct = is_direct and not has_kernel(qualified, "CompositeImplicitAutograd")
        if namespace == "aten" and (is_direct or name in _ALSO_DIRECT):
            packet, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            aten.impl(name, functools.partial(_run_on_host, operator), "PrivateUse1")
    with warnings.catch_warnings(action="ignore"):  # It replaces PyTorch's own, as torch_npu does.
        aten.impl(
            "_has_compatible_shallow_copy_type",
            lambda first, second: first.is_meta == second.is_meta,
            "CompositeImplicitAutograd",
        )
    return torch.device(DEVICE_TYPE, 0)

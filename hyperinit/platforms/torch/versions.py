"""The versions of PyTorch that work, and the private names that the adapter needs of any."""

from __future__ import annotations

import torch

from hyperinit.plugins.versions import check_framework

_IN_C = (
    "DisableTorchFunction DisableTorchFunctionSubclass DispatchKey.CompositeImplicitAutograd "
    "_DisableAutocast _DisableTorchDispatch _TorchDispatchModeKey.FAKE "
    "_disabled_torch_dispatch_impl _disabled_torch_function_impl "
    "_dispatch_has_kernel_for_dispatch_key _get_dispatch_mode _get_function_stack_at "
    "_get_default_device _len_torch_dispatch_stack "
    "_len_torch_function_stack _pop_torch_dispatch_stack _push_on_torch_dispatch_stack "
    "_swap_tensor_impl"
)
PRIVATE_NAMES = [
    *(f"torch:_C.{name}" for name in _IN_C.split()),
    "torch:Tensor._backward_hooks",
    "torch:Tensor._is_view",
    "torch:Tensor._post_accumulate_grad_hooks",
    "torch:Tensor._version",
    "torch:_utils._rebuild_meta_tensor_no_storage",
    "torch:default_generator._cdata",
    "torch:nn.Module._apply",
    "torch:nn.Module._load_from_state_dict",
    "torch:nn.init._no_grad_trunc_normal_",
    "torch:nn.modules.batchnorm._BatchNorm",
    "torch:nn.modules.instancenorm._InstanceNorm",
    "torch:ops.aten.add.Tensor._op_dk",
    "torch:ops.aten.add.Tensor._schema",
    "torch.utils._device:DeviceContext",
    "torch.utils._python_dispatch:TorchDispatchMode",
    "torch.utils._python_dispatch:_disable_current_modes",
    "torch.utils._pytree:tree_map_only",
]


def check() -> None:
    check_framework(
        "PyTorch", torch.__version__, oldest="2.6", newest="2.16", private_names=PRIVATE_NAMES
    )

"""What FSDP2 needs before and after a fill. Its private names are here, as it is imported late."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

import torch
from torch import nn

# Up to 2.9, the first step would move a short shard again, though it is padded already.
_PADS_EVERY_TIME = torch.__version__ < "2.10"


def _is_sharded(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


def _parameters(module: Any) -> list[Any]:
    """FSDP2's own objects for the parameters that a module gathers."""
    if not _is_sharded(module):
        return []
    state = module._get_fsdp_state()
    has_several = hasattr(state, "_fsdp_param_groups")
    groups = state._fsdp_param_groups if has_several else [state._fsdp_param_group]
    return [each for group in groups if group for each in group.fsdp_params]


def reshard(module: Any) -> None:
    """After a forward pass without gradients, FSDP2 leaves gathered copies in the root."""
    if _is_sharded(module):
        module.reshard()


def offloaded(module: nn.Module) -> list[torch.Tensor]:
    """The shards that must be on the CPU, whatever their mesh."""
    return [each.sharded_param for each in _parameters(module) if each.offload_to_cpu]


def adopt_shards(model: nn.Module) -> None:
    """Let FSDP2 copy short shards into padded memory now.

    Left to the first step, that would strand a ``state_dict`` which was taken before it.
    """
    with torch.inference_mode(False), torch.no_grad():
        for parameter in (each for module in model.modules() for each in _parameters(module)):
            parameter.reset_sharded_param()
            if _PADS_EVERY_TIME:
                parameter.reset_sharded_param = partial(_reset_if_replaced, parameter)


def _reset_if_replaced(parameter: Any) -> None:
    held = getattr(parameter._module_info.module, parameter._module_info.param_name)
    padded = parameter._sharded_param_data.untyped_storage()
    if held is not parameter.sharded_param or held._local_tensor.untyped_storage() is not padded:
        type(parameter).reset_sharded_param(parameter)

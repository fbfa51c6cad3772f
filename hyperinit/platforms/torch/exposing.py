"""Makes the writes that leave no trace in a meta tensor's version leave one."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hyperinit.platforms.torch.initializers import is_being_skipped


class ExposedWrites(TorchFunctionMode):
    """For ``Module.apply`` outside a block, so that ``materialize`` can refuse afterwards."""

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func == Tensor.data.__get__ and args[0].is_meta:
            return args[0].detach()  # Unlike `data`, it shares the version.
        result = func(*args, **(kwargs or {}))
        if func == Tensor.is_meta.__get__ and result and is_being_skipped():
            torch.autograd.graph.increment_version(args[0])
        return result

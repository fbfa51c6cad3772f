"""The versions of Paddle that work, and the names without which recording would go wrong."""

from __future__ import annotations

import paddle

from hyperinit.plugins.versions import check_framework

_TENSOR = """
    _copy_to _getitem_dygraph _getitem_from_offset _holder_size _is_initialized
    _is_shared_buffer_with _is_shared_underline_tensor_with _local_shape _local_value _offset
    _set_impl _setitem_dygraph _share_underline_tensor_to _to offset set_tensor strides
"""
# Were one of these renamed, its draws would silently escape the seed.
_OPERATORS = """
    bernoulli exponential_ gaussian gaussian_inplace_ multinomial randint randperm
    truncated_gaussian_random uniform uniform_inplace_
"""
PRIVATE_NAMES = [
    *(f"paddle:Tensor.{name}" for name in _TENSOR.split()),
    *(f"paddle._C_ops:{name}" for name in _OPERATORS.split()),
    "paddle:nn.Layer._transform",
    "paddle:nn.initializer.Initializer.forward",
    "paddle:device._convert_to_place",
    "paddle:base.core.default_cpu_generator",
    "paddle:base.core.reshard",
    "paddle:distributed.ShardingStage3._shard_parameter",
    "paddle:distributed.auto_parallel.api.get_placement_with_sharding",
    "paddle:base.core.set_num_threads",
    "paddle:base.framework.EagerParamBase.set_init_func",
    "paddle:base.framework._current_expected_place_",
    "paddle:base.framework.convert_to_proto_type",
    "paddle.distributed.fleet.meta_parallel:PipelineLayer._synchronize_shared_weights",
]


def check() -> None:
    version = paddle.__version__
    check_framework("Paddle", version, oldest="3.1", newest="3.3", private_names=PRIVATE_NAMES)

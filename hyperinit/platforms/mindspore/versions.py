"""The versions of MindSpore that work, and the private names that internals.py needs of them."""

from __future__ import annotations

import mindspore

from hyperinit.plugins.versions import check_framework

# In 2.8, the older operators miss a tensor's __fallback__, and read a deferred one as zeros.
OLDEST, NEWEST = "2.9", "2.10"

_NAMES = {
    "_c_expression": (
        "TensorPy._item TensorPy._tolist TensorPy._update_data TensorPy.assign_value_cpp "
        "typing.type_id_to_type"
    ),
    "common.initializer": (
        "Initializer._initialize _calculate_correct_fan _calculate_fan_in_and_fan_out "
        "_calculate_gain"
    ),
    "common.parameter": "Parameter._get_parameter_new_args",
    "common.seed": "_GLOBAL_SEED _KERNEL_SEED _reset_op_seed _truncate_seed keyConstant",
    "mint.nn.layer.normalization": "_NormBase",
    "nn": "Cell._non_persistent_buffers_set",
    "nn.layer.normalization": "_BatchNorm _InstanceNorm",
    "nn.layer.rnn_cells": "np",
    "nn.layer.rnns": "np",
    "ops.auto_generate": "Randn RandExt NormalFloatFloat InplaceNormal InplaceUniform as_strided",
    "ops.auto_generate.pyboost_inner_prim": "concat_impl meshgrid_impl stack_ext_impl",
    "ops.functional_overload": "_empty_instance",
    "ops.primitive": "_pynative_executor.sync _run_op",
}
PRIVATE_NAMES = [f"mindspore.{at}:{name}" for at, names in _NAMES.items() for name in names.split()]


def check() -> None:
    version = mindspore.__version__
    check_framework("MindSpore", version, oldest=OLDEST, newest=NEWEST, private_names=PRIVATE_NAMES)

"""Every use of a name that Paddle does not document. test_internals.py checks each."""

from __future__ import annotations

import copy
import functools
import inspect
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import paddle
from paddle.base import core, framework
from paddle.distributed.auto_parallel import api as auto_parallel
from paddle.distributed.auto_parallel.static import dist_input_spec
from paddle.distributed.fleet.base import topology
from paddle.distributed.fleet.meta_parallel.meta_parallel_base import MetaParallelBase
from paddle.distributed.fleet.meta_parallel.parallel_layers import pp_layers
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage2 import GroupShardedStage2
from paddle.distributed.fleet.meta_parallel.sharding.group_sharded_stage3 import GroupShardedStage3
from paddle.distributed.fleet.utils import sequence_parallel_utils
from paddle.nn import initializer
from paddle.nn.layer import norm, rnn
from paddle.nn.utils import spectral_norm_hook, weight_norm_hook

Parameter = framework.EagerParamBase
Place = core.Place
DEVICE_TYPES = (Place, getattr(paddle.device, "Device", Place))  # `Device` is new in 3.3.
ProcessMesh = core.ProcessMesh
DistributedInputSpec = dist_input_spec.DistributedInputSpec
BatchNormBase = norm._BatchNormBase
InstanceNormBase = norm._InstanceNormBase
RNNBase = rnn.RNNBase
SEQUENCE_PARALLEL_LINEARS = (
    sequence_parallel_utils.ColumnSequenceParallelLinear,
    sequence_parallel_utils.RowSequenceParallelLinear,
)
_NORM_HOOKS = (weight_norm_hook.WeightNorm, spectral_norm_hook.SpectralNorm)
# By the name under which they hold the model.
WRAPPERS = {
    "_layers": (paddle.DataParallel, MetaParallelBase),
    "_layer": (GroupShardedStage2, GroupShardedStage3),
}
Chunk = pp_layers.PipelineLayerChunk  # a virtual stage
SYNCHRONIZING = (pp_layers.PipelineLayer, "_synchronize_shared_weights")

# Initialisers: the class whose method does the work, and the attributes that hold its settings.
Initializer = initializer.Initializer
SETTINGS = {
    initializer.ConstantInitializer: ("_value",),
    initializer.UniformInitializer: ("_low", "_high"),
    initializer.NormalInitializer: ("_mean", "_std_dev"),
    initializer.TruncatedNormalInitializer: ("_mean", "_std_dev", "_a", "_b"),
    initializer.XavierInitializer: ("_uniform", "_fan_in", "_fan_out", "_gain"),
    initializer.MSRAInitializer: (
        "_uniform", "_fan_in", "_mode", "_nonlinearity", "_negative_slope",
    ),
    initializer.NumpyArrayInitializer: ("_value",),
    initializer.Bilinear: (),
    initializer.Dirac: ("_groups",),
    initializer.Orthogonal: ("_gain",),
}  # fmt: skip

# The tensor methods that compute in C++ without passing through `paddle._C_ops`.
_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "floordiv", "pow", "mod", "matmul")
TENSOR_METHODS = (
    *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r")),
    *("__gt__", "__ge__", "__lt__", "__le__", "__eq__", "__ne__"),
    *("clone", "contiguous", "detach", "copy_", "set_tensor", "get_tensor", "numpy", "data_ptr"),
    *("_getitem_dygraph", "_setitem_dygraph", "_getitem_from_offset", "_copy_to"),
    *("_share_underline_tensor_to", "_set_impl", "_new_shared_tensor"),
    *("is_contiguous", "stride", "get_strides", "_offset"),
    # These are written in Python, and check for memory or write to it by other means.
    *("set_value", "__bool__", "__float__", "__int__", "__index__", "__complex__", "__dlpack__"),
)
INIT_BY_TENSOR = "__init_by_tensor__"
# What we patch only if it is there, since older versions lack it.
OPTIONAL = {INIT_BY_TENSOR, "_new_shared_tensor", "stride", "_safe_save", "manual_seed"}
# What ``nn.Parameter(tensor)`` runs. It is a subclass in Paddle 3.2, and absent before.
PUBLIC_PARAMETER = getattr(paddle.nn, "Parameter", Parameter)
FROM_TENSOR = INIT_BY_TENSOR if PUBLIC_PARAMETER is Parameter else "__init__"
INIT_BY_SHAPE = "__init_by_shape__" if hasattr(Parameter, "__init_by_shape__") else "__init__"
CAST_METHOD = "_transform"  # of a layer: `Layer.to` and `amp.decorate` call it for each tensor
COPY_METHOD = "_copy_to"  # of a tensor: every move to a device goes through it
TO_METHOD = "_to"  # of a tensor: what `to` calls once it has sorted its arguments
LOCAL_METHOD = "_local_value"  # of a distributed tensor: its part on this rank
MEMORY_METHOD = "_is_initialized"  # of a tensor: whether it has memory
TABLES = ("_parameters", "_buffers", "_sub_layers")  # of a layer
DATA = paddle.Tensor.data  # as it is without our patches
_INIT_FUNCTION = "_init_func"
_has_memory = getattr(paddle.Tensor, MEMORY_METHOD)
_settings_lock = threading.RLock()  # The generator and the number of threads are the process's.
_FIRST_HOOK = -1  # Paddle numbers hooks from 0.


@functools.cache
def operator_bindings() -> list[tuple[dict[str, Any], str, str]]:
    """Where Paddle's modules keep its C++ operators: a namespace, a key, the operator's name."""
    names = {id(op): name for name, op in vars(paddle._C_ops).items() if inspect.isbuiltin(op)}
    namespaces = [
        vars(module)
        for name, module in list(sys.modules.items())
        if re.match(r"paddle($|\._C_ops|\.(tensor|nn|linalg|special|compat)\b)", name) and module
    ]
    return [
        (namespace, key, names[id(value)])
        for namespace in namespaces
        for key, value in namespace.items()
        if id(value) in names
    ]


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Paddle 3.1's C++ takes an empty dictionary for keyword arguments."""
    return function(*args, **kwargs) if kwargs else function(*args)


def has_memory(tensor: Any) -> bool:
    return bool(_has_memory(tensor))


def without_memory(shape: Any, dtype: Any) -> Any:
    kind = core.VarDesc.VarType.DENSE_TENSOR
    return paddle.Tensor(framework.convert_to_proto_type(dtype), list(shape), None, kind, False)


def scalar(value: Any, dtype: Any) -> Any:
    """On the CPU, so that it is rounded alike on every machine."""
    return paddle._C_ops.full([], value, dtype, paddle.CPUPlace())


def replace_data(tensor: Any, source: Any) -> None:
    """Give a tensor the memory, shape, dtype and layout of another. All else about it stays."""
    tensor._set_impl(source)


def is_same_data(tensor: Any, data: Any) -> bool:
    """Whether ``data``, which some tensor's attribute of that name once gave, is this one's."""
    return bool(tensor._is_shared_underline_tensor_with(data))


def share_memory(first: Any, second: Any) -> bool:
    return bool(first._is_shared_buffer_with(second))


def memory_bytes(tensor: Any) -> int:
    return int(tensor._holder_size())


def local_part(tensor: Any) -> Any:
    return tensor._local_value() if tensor.is_dist() else tensor


def local_shape(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor._local_shape if tensor.is_dist() else tensor.shape)


def copied_to(tensor: Any, place: Any) -> Any:
    return paddle.Tensor._copy_to(tensor, place, True)


def place_named(device: str) -> Any:
    current = paddle.get_device()  # It has the index that a bare kind stands for.
    return paddle.device._convert_to_place(current if current.startswith(f"{device}:") else device)


def default_place() -> Any:
    return framework._current_expected_place_()


def as_place(place: Any) -> Any:
    """A place in the general class, as a tensor tells it."""
    general = core.Place()
    general.set_place(place)
    return general


def init_function(tensor: Any) -> Any:
    """What `Parameter.initialize` calls. Paddle hands it on in `deepcopy` and `shard_tensor`."""
    return vars(tensor).get(_INIT_FUNCTION)


def set_init_function(tensor: Any, function: Any) -> None:
    if function is None and not isinstance(tensor, Parameter):
        vars(tensor).pop(_INIT_FUNCTION, None)
    else:
        vars(tensor)[_INIT_FUNCTION] = function


def unwrapped(function: Any) -> Any:
    """An init function as it was before `shard_tensor` wrapped it."""
    while inspect.isfunction(function) and "origin_hook" in function.__code__.co_freevars:
        cell = (function.__closure__ or ())[function.__code__.co_freevars.index("origin_hook")]
        function = cell.cell_contents
    return function


def lazy_initializer(function: Any) -> Any:
    """The initialiser behind an init function that `LazyGuard` set, or ``None``."""
    owner = getattr(getattr(function, "func", None), "__self__", None)
    return owner if isinstance(owner, Initializer) else None


def is_autocasting() -> bool:
    return bool(framework._dygraph_tracer()._amp_level != core.AmpLevel.O0)


def has_own_seed(init: Any) -> bool:
    return bool(getattr(init, "_seed", 0))


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draw from a seed on the CPU, and leave the generator as it was."""
    generator = core.default_cpu_generator()
    with _settings_lock, ExitStack() as stack:
        stack.callback(generator.set_state, generator.get_state())
        generator.manual_seed(seed)
        yield


@contextmanager
def one_thread() -> Iterator[None]:
    """Paddle cannot be asked for its number of threads, which it takes from the environment."""
    usual = os.environ.get("MKL_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS") or 1
    with _settings_lock, ExitStack() as stack:
        stack.callback(core.set_num_threads, int(usual))
        core.set_num_threads(1)
        yield


def own_parameters(layer: Any) -> dict[str, Any]:
    return layer._parameters  # type: ignore[no-any-return]


def own_buffers(layer: Any) -> dict[str, Any]:
    return layer._buffers  # type: ignore[no-any-return]


def own_sublayers(layer: Any) -> dict[str, Any]:
    return layer._sub_layers  # type: ignore[no-any-return]


def other_attributes(layer: Any) -> Iterator[tuple[str, Any]]:
    """A layer's attributes beside those that every layer has."""
    common = _common_attributes()
    return ((name, value) for name, value in vars(layer).items() if name not in common)


@functools.cache
def _common_attributes() -> frozenset[str]:
    common = vars(paddle.nn.Layer("hyperinit"))  # Its own name keeps Paddle's counters.
    return frozenset([*common, "_layers_desc"])  # A pipeline's list of all stages' layers.


def pipeline_steps(pipeline: Any) -> list[Any]:
    """The layers, descriptions of layers and functions of all stages."""
    return list(vars(pipeline).get("_layers_desc", ()))


def chunk_steps(chunk: Any) -> Iterator[tuple[str, Any]]:
    """A virtual stage's layers and functions, with their names in it."""
    for index, step in enumerate(chunk.run_function):
        if isinstance(step, pp_layers.CUDAGraphedLayer):
            yield from ((f"{index}._layer.{n}", each) for n, each in enumerate(step._layer))
        else:
            yield str(index), step


def is_persistent(layer: Any, buffer_name: str) -> bool:
    return buffer_name not in layer._non_persistable_buffer_names_set


def is_recomputed(layer: Any, name: str) -> bool:
    hooks = layer._forward_pre_hooks.values()
    return any(isinstance(hook, _NORM_HOOKS) and hook.name == name for hook in hooks)


def set_first_hook(layer: Any, hook: Callable[..., None] | None) -> None:
    """Run ``hook`` before a forward pass and its other hooks, or stop doing so."""
    hooks = layer._forward_pre_hooks
    if hook is None:
        hooks.pop(_FIRST_HOOK, None)
    else:
        hooks[_FIRST_HOOK] = hook
        hooks.move_to_end(_FIRST_HOOK, last=False)


def padding_row(layer: Any) -> int | None:
    row = layer._padding_idx if isinstance(layer, paddle.nn.Embedding) else None
    return None if row is None else int(row)


def forget_fused_weight(layer: Any) -> None:
    """Drop the second copy of its weights that a recurrent layer keeps for cuDNN."""
    layer._flat_weight = []


def lacks_fused_weight(layer: Any) -> bool:
    return isinstance(layer, RNNBase) and getattr(layer, "_flat_weight", None) == []


# Where a recurrent layer copies its weights into that one.
FUSING = (paddle._legacy_C_ops, "coalesce_tensor")
# What `dist.reshard` runs. It crashes the process on a tensor without memory.
RESHARDING = (core, "reshard")
# Where `shard_optimizer` reshards each parameter in place, for stage 3.
STAGE_3 = (paddle.distributed.ShardingStage3, "_shard_parameter")
# Where a state dict passes on its way to code that skips a tensor without memory, or crashes.
SAVING = [
    (paddle.framework.io, "_safe_save"),
    (sys.modules[paddle.distributed.save_state_dict.__module__], "flatten_state_dict"),
]


def is_checkpointing(module: str) -> bool:
    """Whether a module is part of `dist.save_state_dict`, which skips tensors without memory."""
    return module.startswith("paddle.distributed.") and "checkpoint." in module


def model_parallel_group() -> Any:
    groups = topology._HYBRID_PARALLEL_GROUP
    return groups and groups.get_model_parallel_group()


def shard_options(placement: Any) -> dict[str, int]:
    """``shard_order`` and ``split_factor``, which a tensor's placements only tell in print."""
    return {key: int(value) for key, value in re.findall(r"(\w+)=(-?\d+)", str(placement))}


def placements_of(tensor: Any) -> list[Any]:
    """Paddle does not take back the objects that it gives for a dimension that is split twice."""
    shard = paddle.distributed.Shard
    return [shard(**shard_options(p)) if p.is_shard() else p for p in tensor.placements]


def shard_for_stage_3(stage: Any, parameter: Any) -> None:
    """Give a parameter without memory the layout that `STAGE_3` gives a real one."""
    mesh = parameter.process_mesh if parameter.is_dist() else stage._mesh

    def place(placements: list[Any]) -> None:
        blank = without_memory(parameter.shape, parameter.dtype)
        replace_data(parameter, paddle.Tensor(blank, process_mesh=mesh, placements=placements))

    if mesh is not None:
        if not parameter.is_dist():
            place([paddle.distributed.Replicate()] * len(mesh.shape))
        placements = auto_parallel.get_placement_with_sharding(parameter, stage._sharding_axis)
        place(placements[: len(mesh.shape)])  # `shard_layer` gives too many.


def innermost_optimizer(optimizer: Any) -> Any:
    """Past the wrappers of ``shard_optimizer`` and fleet."""
    while (inner := getattr(optimizer, "_inner_opt", None)) is not None:
        optimizer = inner
    return optimizer


def optimized_parameters(optimizer: Any) -> list[Any]:
    listed = optimizer._parameter_list or ()
    groups = (each["params"] if isinstance(each, dict) else [each] for each in listed)
    return [parameter for group in groups for parameter in group if not parameter.stop_gradient]


def scheduler_of(optimizer: Any) -> Any:
    return optimizer._learning_rate


def state_after_a_step(
    optimizer: Any, parameters: list[Any]
) -> tuple[dict[str, Any], Callable[[], None]]:
    """The state, with the accumulators that a step would add, and a call that adds them."""
    inner = innermost_optimizer(optimizer)
    fields = ["_master_weights", "_already_create_accumulator", "_accumulators"]
    before = {name: vars(inner)[name] for name in [*fields, "_accumulators_holder"]}
    after = {name: copy.copy(before[name]) for name in fields}
    after["_accumulators_holder"] = {}
    after["_accumulators"].update({k: dict(v) for k, v in before["_accumulators"].items()})
    # Only the wrapper from shard_optimizer is itself an Optimizer. It shards what it creates.
    creator = optimizer if isinstance(optimizer, paddle.optimizer.Optimizer) else inner
    inner.helper = inner.helper or paddle.base.layer_helper.LayerHelper(type(inner).__name__)
    vars(inner).update(after)
    try:
        with paddle.no_grad(), paddle.utils.unique_name.guard():
            creator._create_accumulators(
                paddle.base.default_main_program().global_block(), parameters
            )
        return inner.state_dict(), lambda: vars(inner).update(after)
    finally:
        vars(inner).update(before)

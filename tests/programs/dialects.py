"""The words of a program, in each framework's public names."""

import copy
import functools
import operator
from types import SimpleNamespace

import numpy as np
import scipy.special

import hyperinit


def _common(backend):
    def fill(model, stage=0, **options):
        hyperinit.materialize(model, rename={"": f"stage{stage}"} if stage else None, **options)

    return {
        "block": functools.partial(hyperinit.init_empty_weights, backend=backend),
        "fill": fill,
        "deepcopy": copy.deepcopy,
        "buffer": lambda layer, name, tensor: layer.register_buffer(name, tensor),
        "data": lambda tensor: tensor.detach(),
        "clone": lambda tensor: tensor.clone(),
        "erfinv": lambda tensor: tensor.erfinv(),
        "tanh": lambda tensor: tensor.tanh(),
        "permute": lambda tensor, order: tensor.permute(*order),
        "narrow": lambda tensor, axis, start, length: tensor.narrow(axis, start, length),
        "unsqueeze": lambda tensor, axis: tensor.unsqueeze(axis),
        "chunk": lambda tensor, parts, axis: tensor.chunk(parts, axis),
        "unbind": lambda tensor, axis: tensor.unbind(axis),
        "broadcast": lambda tensor, shape: tensor.broadcast_to(shape),
        "normal_": lambda tensor, mean, std: tensor.normal_(mean, std),
        "uniform_": lambda tensor, low, high: tensor.uniform_(low, high),
        "fill_": lambda tensor, number: tensor.fill_(number),
        "scale_": lambda tensor, number: tensor.mul_(number),
        "add_": lambda tensor, other: tensor.add_(other),
        "copy_": lambda tensor, other: tensor.copy_(other),
    }


def _torch():
    import torch
    from torch import nn

    return _common("torch") | {
        "Layer": nn.Module,
        "linear": lambda size: nn.Linear(size, size),
        "parameter": nn.Parameter,
        "randn": torch.randn,
        "rand": torch.rand,
        "truncated": lambda shape: nn.init.trunc_normal_(torch.empty(shape), std=0.5, a=-1, b=1),
        "around": torch.normal,
        "full": lambda shape, number: torch.full(shape, float(number)),
        "cast": lambda tensor, dtype: tensor.to(getattr(torch, dtype)),
        "clamp": torch.clamp,
        "concat": torch.cat,
        "where": torch.where,
        "from_numpy": torch.tensor,
        "to_numpy": lambda tensor: tensor.detach().float().numpy(),
    }


def _paddle():
    import paddle
    from paddle import nn

    def created(shape, dtype, initializer):
        return paddle.create_parameter(shape, dtype, default_initializer=initializer)

    def parameter(tensor):
        made = created(tensor.shape, tensor.dtype, nn.initializer.Constant(0))
        made.set_value(tensor)
        return made

    def truncated(shape):
        return created(shape, "float32", nn.initializer.TruncatedNormal(std=0.5)).detach()

    def sliced(tensor, axis, start, length):
        return tensor[(*[slice(None)] * axis, slice(start, start + length))]

    def narrow(tensor, *where):
        """Paddle's own forgets the offset of a view, and Paddle 3.1 has none."""
        is_right = hasattr(tensor, "narrow") and not tensor.offset
        return tensor.narrow(*where) if is_right else sliced(tensor, *where)

    def chunk(tensor, parts, axis):
        """Paddle's own makes copies."""
        length = tensor.shape[axis] // parts
        return [sliced(tensor, axis, part * length, length) for part in range(parts)]

    return _common("paddle") | {
        "permute": lambda tensor, order: tensor.transpose(list(order)),
        "narrow": narrow,
        "chunk": chunk,
        "Layer": nn.Layer,
        "linear": lambda size: nn.Linear(size, size),
        "parameter": parameter,
        "randn": paddle.randn,
        "rand": paddle.rand,
        "truncated": truncated,
        "around": lambda mean, std: paddle.randn(mean.shape) * std + mean,
        "full": lambda shape, number: paddle.full(shape, float(number)),
        "cast": paddle.cast,
        "clamp": paddle.clip,
        "concat": paddle.concat,
        "where": paddle.where,
        "scale_": lambda tensor, number: tensor.scale_(number),
        "copy_": lambda tensor, other: paddle.assign(other, tensor),
        "from_numpy": paddle.to_tensor,
        "to_numpy": lambda tensor: tensor.astype("float32").numpy(),
    }


def _mindspore():
    import mindspore
    from mindspore import Parameter, Tensor, nn, ops
    from mindspore.common.initializer import TruncatedNormal, initializer

    from hyperinit.platforms.mindspore import init_parameters

    def fill(model, stage=0, **options):
        if stage:
            init_parameters(model, stage, **options)
        else:
            hyperinit.materialize(model, **options)

    return _common("mindspore") | {
        "fill": fill,
        "Layer": nn.Cell,
        "linear": lambda size: nn.Dense(size, size),
        "parameter": Parameter,
        "data": lambda tensor: tensor.data,
        "clone": lambda tensor: tensor * 1,  # The CPU build has no kernel for clone.
        "randn": ops.randn,
        "rand": ops.rand,
        "truncated": lambda shape: Parameter(initializer(TruncatedNormal(0.5), shape)) * 1,
        "around": lambda mean, std: ops.randn(mean.shape) * std + mean,
        "full": lambda shape, number: ops.full(shape, float(number), dtype=mindspore.float32),
        "cast": lambda tensor, dtype: tensor.astype(getattr(mindspore, dtype)),
        "clamp": ops.clamp,
        "concat": ops.cat,
        "where": ops.where,
        "from_numpy": Tensor,
        "to_numpy": lambda tensor: np.array(tensor.astype(mindspore.float32).asnumpy()),
    }


# Plain construction in NumPy, which has to be handed its draws.
NUMPY = {
    "Layer": SimpleNamespace,
    "linear": lambda size: SimpleNamespace(
        weight=np.empty((size, size), "float32"), bias=np.empty(size, "float32")
    ),
    "parameter": np.asarray,
    "buffer": setattr,
    "deepcopy": copy.deepcopy,
    "data": np.ndarray.view,
    "clone": np.copy,
    "erfinv": scipy.special.erfinv,
    "full": lambda shape, number: np.full(shape, number, "float32"),
    "clamp": np.clip,
    "concat": np.concatenate,
    "where": np.where,
    "tanh": np.tanh,
    "permute": np.transpose,
    "narrow": lambda array, axis, start, length: np.split(array, [start, start + length], axis)[1],
    "unsqueeze": np.expand_dims,
    "chunk": np.split,
    "unbind": lambda array, axis: [
        part.squeeze(axis) for part in np.split(array, array.shape[axis], axis)
    ],
    "broadcast": np.broadcast_to,
    "fill_": np.ndarray.fill,
    "scale_": operator.imul,
    "add_": operator.iadd,
    "copy_": np.copyto,
    "from_numpy": np.copy,
    "to_numpy": np.copy,
}

# In the order in which they must be imported.
DIALECTS = {"mindspore": _mindspore, "torch": _torch, "paddle": _paddle}


@functools.cache
def dialect(backend):
    return DIALECTS[backend]()

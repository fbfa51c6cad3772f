"""PyTorch's tensors as NumPy arrays, in any dtype."""

import numpy as np

from hyperinit.core.dtypes import as_dtype


def arrays(tensors):
    import torch

    def array(tensor):
        copy = tensor.detach().clone(memory_format=torch.contiguous_format)
        data = bytes(copy.untyped_storage().tolist())
        return np.frombuffer(data, as_dtype(tensor.dtype)).reshape(tensor.shape)

    return {name: array(tensor) for name, tensor in tensors.items()}

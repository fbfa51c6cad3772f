"""Writes through chains of views land where they do plainly, and where NumPy puts them."""

import random

import numpy as np
import paddle
import pytest
from paddle import nn

from tests.platforms.paddle.models import built, deferred, holding, values

START = np.arange(48, dtype="float32").reshape(2, 4, 6) + 1


def weight(start=START):
    given = nn.initializer.Assign(start)
    return paddle.create_parameter(start.shape, "float32", default_initializer=given)


def random_view(rng, tensor, array):
    """One more view of both."""
    dim = rng.randrange(array.ndim)
    size, before = array.shape[dim], (slice(None),) * dim
    start = rng.randrange(size)
    stop = rng.randint(start + 1, size)
    order = rng.sample(range(array.ndim), array.ndim)
    ways = [
        lambda: (tensor.transpose(order), array.transpose(order)),
        lambda: (tensor.T, array.T),
        lambda: (tensor.unsqueeze(dim), np.expand_dims(array, dim)),
        lambda: (tensor.detach(), array),
    ]
    indices = [slice(start, stop, rng.randint(1, 3)), *([start] if array.ndim > 1 else [])]
    ways += [lambda i=i: (tensor[(*before, i)], array[(*before, i)]) for i in indices]
    # Paddle's own `narrow`, which is new in 3.2, forgets the offset of a view.
    if hasattr(tensor, "narrow") and tensor.offset == 0:
        part = array[(*before, slice(start, stop))]
        ways += [lambda: (tensor.narrow(dim, start, stop - start), part)] * 2
    if array.ndim > 1:
        ways.append(lambda: (tensor.unbind(dim)[start], array[(*before, start)]))
    if array.flags.c_contiguous and tensor.is_contiguous():
        ways.append(lambda: (tensor.reshape([-1, size]), array.reshape(-1, size)))
    return rng.choice(ways)()


def written_through_views(seed):
    rng, model, expected, layouts = random.Random(seed), holding(w=weight()), START.copy(), []
    with paddle.no_grad():
        for _ in range(3):
            tensor, array = model.w, expected
            for _ in range(rng.randint(1, 4)):
                tensor, array = random_view(rng, tensor, array)
            if rng.random() < 0.5:
                tensor.fill_(-1)
                array[...] = -1
            else:
                tensor.scale_(2)
                array *= 2
            sizes = zip(tensor.shape, tensor.strides, strict=True)
            layouts.append((tensor.offset, [stride for size, stride in sizes if size > 1]))
    model.expected, model.layouts = expected, layouts
    return model


@pytest.mark.parametrize("seed", range(60))
def test_a_chain_of_views_is_written_as_in_numpy(seed):
    model = built(lambda: written_through_views(seed))
    np.testing.assert_array_equal(values(model.w), model.expected)
    assert model.layouts == written_through_views(seed).layouts


def test_narrowing_a_transposed_weight_reaches_a_column():
    def build():
        model = holding(w=weight(np.ones((2, 4), "float32")))
        model.w.data.T.narrow(0, 0, 1).zero_()
        return model

    assert built(build).w.tolist() == [[0, 1, 1, 1]] * 2


@pytest.mark.parametrize("run", [deferred, lambda work: work()], ids=["in a block", "outside"])
def test_a_deferred_tensors_address_can_be_compared_but_not_read(run, tmp_path):
    safetensors = pytest.importorskip("safetensors.paddle")
    w, other = deferred(weight), deferred(weight)
    alias = w.detach()
    assert run(lambda: w.data_ptr() == alias.data_ptr() != other.data_ptr())
    with pytest.raises(Exception, match="is deferred, so it"):
        run(lambda: safetensors.save_file({"w": w}, tmp_path / "w.safetensors"))

"""`StoredTensor.reshape` and `.transpose`: NumPy's values, for no more than a shard's bytes."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from hyperinit import HyperinitError, concat, open_checkpoint
from hyperinit.checkpoint.stored.tensors import recipe_of
from hyperinit.core.layout.boxes import index_of
from hyperinit.core.recipes.base import Context
from tests.checkpoint.checks import assert_same
from tests.strategies import boxes_in

SMALL = np.arange(720, dtype=np.float32).reshape(6, 10, 12)
LARGE = np.arange(1 << 22, dtype=np.float32).reshape(16, 512, 512)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    file = tmp_path_factory.mktemp("stored") / "model.safetensors"
    save_file({"small": SMALL, "large": LARGE}, file)
    return open_checkpoint(file)


@st.composite
def shapes_of(draw, size):
    shape = []
    for _ in range(draw(st.integers(0, 3))):
        shape.append(draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0])))
        size //= shape[-1]
    shape.insert(draw(st.integers(0, len(shape))), draw(st.sampled_from([size, -1])))
    return shape


@given(st.data())
def test_any_chain_equals_numpys(stored, data):
    tensor, array = stored["small"], SMALL
    for step in data.draw(st.lists(st.sampled_from("rrtic"), max_size=6)):
        if step == "r":
            shape = data.draw(shapes_of(array.size))
            tensor, array = tensor.reshape(shape), array.reshape(shape)
        elif step == "t":
            axes = data.draw(st.permutations(range(-array.ndim, 0)))
            tensor, array = tensor.transpose(*axes), array.transpose(*axes)
        elif step == "i":
            index = index_of(data.draw(boxes_in(array.shape)))
            tensor, array = tensor[index], array[index]
        else:
            tensor, array = concat([tensor, tensor], -1), np.concatenate([array, array], -1)
    assert_same(tensor, array)


ARRANGEMENTS = {
    "merged": lambda w, join: w.reshape(-1, 512),
    "split": lambda w, join: w.reshape(-1).reshape(1024, 4096),
    "for rotary heads": lambda w, join: (
        w.reshape(64, 64, 2, 512).transpose(0, 2, 1, 3).reshape(-1, 512)
    ),
    "stacked, then merged": lambda w, join: join([w[n][None] for n in range(16)], 0).reshape(
        -1, 512
    ),
    "joined, then split": lambda w, join: join([w.reshape(-1)] * 2, 0).reshape(-1, 16384),
}


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize("dim", [0, 1])
def test_a_shard_reads_only_itself(stored, arrangement, dim):
    arrange = ARRANGEMENTS[arrangement]
    tensor, array = arrange(stored["large"], concat), arrange(LARGE, np.concatenate)
    eighth = array.shape[dim] // 8
    index = (slice(None),) * dim + (slice(eighth, 2 * eighth),)
    context = Context()
    assert_same(recipe_of(tensor[index]).compute(context), array[index])
    assert sum(context.reads) <= 1.1 * math.prod(array[index].shape) * 4


@pytest.mark.parametrize(
    "mistake",
    [
        lambda w: w.reshape(7, -1),
        lambda w: w.reshape(-1, -1),
        lambda w: w.reshape("6"),
        lambda w: w.transpose(0, 1),
        lambda w: w.transpose(0, 1, 1),
        lambda w: w.transpose(0, 1, 3),
    ],
)
def test_mistakes(stored, mistake):
    with pytest.raises(HyperinitError, match=r"shape \(6, 10, 12\)"):
        mistake(stored["small"])

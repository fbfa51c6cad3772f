"""What only a real GPU can show. A fall back to the host warns, and so fails these tests."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import hyperinit
from hyperinit.core.dtypes import BFLOAT16, as_dtype
from hyperinit.core.layout import boxes
from hyperinit.core.random import kernel
from hyperinit.core.random.stream import Normal, TruncatedNormal, Uniform, derive_key
from hyperinit.platforms.torch.accelerator import AcceleratorBuffer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
# The last one, so that a machine with several shows any work that strays to the first.
GPU = torch.device("cuda", max(torch.cuda.device_count() - 1, 0))
KEY = derive_key(0, "weight", 0)


@pytest.fixture(autouse=True)
def eager_kernel(monkeypatch):
    monkeypatch.setattr("hyperinit.platforms.torch.accelerator._WORTH_STARTING", 0)


def bytes_of(tensor):
    return tensor.cpu().view(torch.uint8).numpy().tobytes()


def deferred():
    with hyperinit.init_empty_weights(backend="torch"):
        model = nn.Sequential(
            nn.Embedding(40_000, 1024, padding_idx=7), nn.Linear(1024, 1023), nn.BatchNorm1d(1023)
        )
        model.scaled = nn.Parameter(torch.randn(8192, 4096) * 0.1)
    return model


def assert_on_the_gpu_and_equal(model, expected):
    assert {tensor.device for tensor in model.state_dict().values()} == {GPU}
    torch.testing.assert_close(
        model.state_dict(), expected.state_dict(), rtol=0, atol=0, check_device=False
    )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    ("shape", "offset", "strides"),
    [
        ((2**22,), 2**34 - 2**21, (1,)),
        ((2048, 256), 256, (4096, 1)),
        ((2047, 255), 3, (4097, 1)),
        ((40, 9001), 1, (2**31, 1)),
        ((512, 1024), 0, (1, 512)),
    ],
)
def test_the_kernel_gives_the_cpus_bits(shape, offset, strides, dtype):
    expected = np.empty(shape, as_dtype(dtype))
    for distribution in (
        Uniform(-0.1, 0.3),
        Normal(0.1, 0.02),
        Normal(0, 1e-39),
        TruncatedNormal(0, 1, -2, 2),
        TruncatedNormal(0, 1, 5, math.inf),
    ):
        buffer = AcceleratorBuffer(shape, expected.dtype, GPU)
        assert buffer.draw(boxes.whole(shape), distribution, KEY, offset, strides)
        buffer.finish()
        kernel.draw(distribution, KEY, expected, offset, strides)
        assert bytes_of(buffer.tensor) == expected.tobytes(), distribution


def test_a_shard_of_more_than_2_to_the_31_elements():
    size, expected = 2**31 + 4096, np.empty(8192, BFLOAT16)
    if torch.cuda.mem_get_info(GPU)[0] < 3 * size:
        pytest.skip("needs 6 GiB of free GPU memory")
    buffer = AcceleratorBuffer((size,), BFLOAT16, GPU)
    assert buffer.draw((range(size),), Normal(0, 1), KEY, 0, (1,))
    buffer.finish()
    kernel.draw(Normal(0, 1), KEY, expected, size - 8192, (1,))
    assert bytes_of(buffer.tensor[-8192:]) == expected.tobytes()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("dim", [0, 1])
def test_materialize_gives_the_cpus_shards(dim, dtype):
    plan = hyperinit.ShardPlan(hyperinit.Mesh(tp=3), {"[01].weight": hyperinit.Shard(dim)}, rank=1)
    options = {"seed": 0, "dtype": dtype, "plan": plan}
    assert_on_the_gpu_and_equal(
        hyperinit.materialize(deferred(), device=GPU, **options),
        hyperinit.materialize(deferred(), device="cpu", **options),
    )


def test_load_on_a_side_stream(tmp_path):
    expected, model = hyperinit.materialize(deferred(), seed=0, device="cpu"), deferred()
    torch.save(expected.state_dict(), tmp_path / "model.pt")
    with torch.cuda.stream(torch.cuda.Stream(GPU)):
        hyperinit.load(model, tmp_path / "model.pt", device=GPU)
    assert_on_the_gpu_and_equal(model, expected)

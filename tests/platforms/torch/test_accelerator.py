"""The accelerator path through the real fill loop, with the CPU standing in as the device."""

import sys
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

import hyperinit
from hyperinit.core.dtypes import FLOAT32, as_dtype
from hyperinit.core.filling import loop
from hyperinit.core.random import kernel
from hyperinit.platforms.torch import accelerator
from hyperinit.platforms.torch.accelerator import AcceleratorBuffer
from hyperinit.platforms.torch.backend import TorchBackend

CPU = torch.device("cpu")
SLAB = 4096
TRITON_KERNEL = "hyperinit.platforms.torch.triton_kernel"


class LateLink(accelerator._Link):
    """Copies only when someone waits for it, so that a missing wait leaves wrong values."""

    def __init__(self):
        self.pending, self.host_sizes, self.most_pending = [], [], 0
        self.lock = threading.Lock()

    def host_memory(self, size):
        self.host_sizes.append(size)
        return super().host_memory(size)

    def send(self, values, target):
        def arrive():
            with self.lock:
                if arrive in self.pending:
                    target.copy_(values)
                    self.pending.remove(arrive)

        target.fill_(99)
        with self.lock:
            self.pending.append(arrive)
            self.most_pending = max(self.most_pending, len(self.pending))
        return arrive

    def drain(self):
        for arrive in list(self.pending):
            arrive()


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch):
    monkeypatch.setattr(accelerator, "_stages", {})
    monkeypatch.setattr(loop, "_SLAB_BYTES", SLAB)
    monkeypatch.setattr(loop, "INLINE_BYTES", SLAB)
    accelerator._checked_kernel.cache_clear()
    yield
    accelerator._checked_kernel.cache_clear()


@pytest.fixture
def stand_in(monkeypatch):
    """Call it to send every later shard through an `AcceleratorBuffer`."""

    def elsewhere(method):
        # The backend takes any name but "cpu" for an accelerator's.
        return lambda *arguments: method(*arguments[:-1], "cpu:0")

    def start(link, threads=2):
        monkeypatch.setattr("hyperinit.plugins.Backend._threads", lambda self: threads)
        monkeypatch.setattr(accelerator, "_link_to", lambda device: link)
        monkeypatch.setattr(accelerator, "_WORTH_A_KERNEL", 1000)
        monkeypatch.setattr(accelerator, "_WORTH_STARTING", 1000)
        monkeypatch.setattr(TorchBackend, "allocate", elsewhere(TorchBackend.allocate))
        monkeypatch.setattr(TorchBackend, "install", elsewhere(TorchBackend.install))
        return link

    return start


def deferred():
    with hyperinit.init_empty_weights(include_buffers=True, backend="torch"):
        model = nn.Sequential(
            nn.Embedding(300, 64, padding_idx=7), nn.Linear(64, 200), nn.BatchNorm1d(200)
        )
        model.scaled = nn.Parameter(torch.randn(70, 64) * 0.1)
        model.nothing = nn.Parameter(torch.zeros(0, 4))
        model.register_buffer("mask", torch.ones(9, dtype=torch.bool))
    return model


def materialized(**options):
    return hyperinit.materialize(deferred(), seed=3, **options).state_dict()


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("threads", [1, 12])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_slabs_pass_through_a_bounded_set_of_stages(stand_in, threads, dtype):
    expected = materialized(dtype=dtype)
    link = stand_in(LateLink(), threads)
    assert_equal(materialized(dtype=dtype), expected)
    assert max(link.host_sizes) <= SLAB
    assert 1 < link.most_pending <= accelerator._STAGES  # Filling went on during the copies.
    assert not link.pending


def test_a_fused_column_shard_with_blocking_copies(stand_in):
    rules = {"0.weight": hyperinit.Shard(1, segments=(16, 48))}
    plan = hyperinit.ShardPlan(hyperinit.Mesh(tp=2), rules, rank=1)
    expected = materialized(plan=plan)
    stand_in(accelerator._Link())
    assert_equal(materialized(plan=plan), expected)


def test_load_with_a_cast(stand_in):
    stored, expected = materialized(), materialized(dtype="float16")
    stand_in(LateLink())
    model = deferred()
    hyperinit.load(model, stored, dtype="float16")
    assert_equal(model.state_dict(), expected)


def test_other_threads_can_fill_under_inference_mode(stand_in):
    expected, model = materialized(), deferred()
    stand_in(LateLink())
    with torch.inference_mode():
        hyperinit.materialize(model, seed=3)
    assert_equal(model.state_dict(), expected)


def test_staging_is_not_deferred_inside_a_block(stand_in):
    expected, model = materialized(), deferred()
    stand_in(LateLink(), threads=1)
    with hyperinit.init_empty_weights(backend="torch"):
        hyperinit.materialize(model, seed=3)
    assert_equal(model.state_dict(), expected)


def test_a_failing_source_gives_its_stage_back():
    def fail(out):
        raise OSError("unreadable")

    buffer = AcceleratorBuffer((4,), FLOAT32, CPU)
    with pytest.raises(OSError, match="unreadable"):
        buffer.fill((range(4),), fail)
    assert accelerator._stages_of(CPU).qsize() == accelerator._STAGES


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float64", "int8", "uint16", "complex64"])
def test_other_dtypes(name):
    buffer = AcceleratorBuffer((2, 3), as_dtype(name), CPU)
    values = np.arange(6).reshape(2, 3).astype(as_dtype(name))
    buffer.fill((range(2), range(3)), lambda out: np.copyto(out, values))
    buffer.finish()
    assert buffer.tensor.tolist() == [[0, 1, 2], [3, 4, 5]]


class DrawingLink(LateLink):
    runs_triton = True


def use_kernel(monkeypatch, after=lambda out: None):
    """The CPU's kernel stands in for Triton's. Returns the shapes that it is asked for."""
    shapes = []

    def draw(distribution, key, out, offset, strides):
        shapes.append(tuple(out.shape))
        kernel.draw(distribution, key, out.numpy(), offset, strides)
        after(out)
        return True

    monkeypatch.setitem(sys.modules, TRITON_KERNEL, types.SimpleNamespace(draw=draw))
    return shapes


def test_large_draws_run_on_the_device_after_one_check(stand_in, monkeypatch):
    expected, shapes = materialized(), use_kernel(monkeypatch)
    stand_in(DrawingLink())
    assert_equal(materialized(), expected)
    assert shapes.count((8192,)) == 1
    assert (200, 64) in shapes
    assert (200,) not in shapes


def one_bit_off(out):
    out.view(torch.int32).view(-1)[-1] ^= 1


def no_compiler(out):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (one_bit_off, "does not give the CPU's bits"),
        (no_compiler, "Triton cannot be used.*C compiler"),
        (None, "Triton cannot be used.*ModuleNotFoundError"),
    ],
)
def test_without_a_right_kernel_the_host_fills_after_one_warning(
    stand_in, monkeypatch, fault, message
):
    expected = materialized()
    use_kernel(monkeypatch, fault)
    if fault is None:
        monkeypatch.setitem(sys.modules, TRITON_KERNEL, None)
    stand_in(DrawingLink())
    with pytest.warns(hyperinit.HyperinitWarning, match=message) as caught:
        results = [materialized(), materialized()]
    assert len(caught) == 1
    assert_equal(results, [expected, expected])

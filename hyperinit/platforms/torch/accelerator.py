"""Shards on an accelerator: drawn there if it has the CPU's bits, and else copied in pieces."""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from hyperinit.core.dtypes import FLOAT32, Array, DType
from hyperinit.core.errors import warn
from hyperinit.core.filling.backend import DeviceBuffer
from hyperinit.core.layout import boxes
from hyperinit.core.layout.boxes import Box, Shape
from hyperinit.core.random import kernel
from hyperinit.core.random.stream import Distribution, Key, Normal, derive_key
from hyperinit.platforms.torch import internals
from hyperinit.platforms.torch.arrays import torch_dtype

# Each holds one slab of the fill loop, so this bounds the host memory of a load or a fill.
_STAGES = 16
# The host draws this many values sooner than a kernel is launched.
_WORTH_A_KERNEL = 1 << 18
# Triton takes a second or so to start, in which the host draws about this many. So the host draws
# a process's first ones, and a small model never loads Triton.
_WORTH_STARTING = 1 << 29
_wanted = Counter[torch.device]()


class AcceleratorBuffer(DeviceBuffer):
    """An unwritten ``tensor`` on a device."""

    def __init__(self, shape: Shape, dtype: DType, device: torch.device) -> None:
        # Inference mode is per thread, and other threads could not write a tensor made in it.
        with torch.inference_mode(False):
            self.tensor = torch.empty(shape, dtype=torch_dtype(dtype), device=device)
        self._dtype = dtype
        self._link = _link_to(self.tensor.device)

    def fill(self, box: Box, produce: Callable[[Array], None]) -> None:
        shape, size = boxes.shape_of(box), boxes.volume(box) * self._dtype.itemsize
        if not size:
            return
        stages = _stages_of(self.tensor.device)
        stage = stages.get()
        try:
            with internals.unrecorded(), self._link.selected():
                stage.wait()
                if stage.memory is None or len(stage.memory) < size:
                    stage.memory = self._link.host_memory(size)
                memory = stage.memory[:size]
                produce(memory.numpy().view(self._dtype).reshape(shape))
                values = memory.view(self.tensor.dtype).view(shape)
                stage.wait = self._link.send(values, self.tensor[boxes.index_of(box)])
        finally:
            stages.put(stage)

    def draw(
        self, box: Box, distribution: Distribution, key: Key, offset: int, strides: Shape
    ) -> bool:
        if not self._link.runs_triton or boxes.volume(box) < _WORTH_A_KERNEL:
            return False
        _wanted[self.tensor.device] += boxes.volume(box)
        if _wanted[self.tensor.device] < _WORTH_STARTING:
            return False
        with internals.unrecorded(), self._link.selected():
            draw = _checked_kernel(self.tensor.device)
            out = self.tensor[boxes.index_of(box)]
            return draw is not None and draw(distribution, key, out, offset, strides)

    def finish(self) -> None:
        self._link.drain()


class _Link:
    """The way to any device: copies that block, one at a time, since not all are thread-safe."""

    runs_triton = False
    _lock = threading.Lock()

    def selected(self) -> contextlib.AbstractContextManager[object]:
        """A block in which this thread's work goes to the device, in order."""
        return contextlib.nullcontext()

    def host_memory(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu")

    def send(self, values: torch.Tensor, target: torch.Tensor) -> Callable[[], None]:
        """Start a copy. The function returned waits until ``values`` may be overwritten."""
        with self._lock:
            target.copy_(values)
        return _no_wait

    def drain(self) -> None:
        """Wait for all work."""


class _CudaLink(_Link):
    """Copies from pinned memory, which run while the host reads the next piece."""

    runs_triton = True

    def __init__(self, device: torch.device) -> None:
        # The allocator may reuse memory that this stream is still reading, so all threads use it.
        self._stream = torch.cuda.current_stream(device)

    @contextlib.contextmanager
    def selected(self) -> Iterator[None]:
        # A new thread starts on GPU 0, where it would otherwise create a context.
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            yield

    def host_memory(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def send(self, values: torch.Tensor, target: torch.Tensor) -> Callable[[], None]:
        target.copy_(values, non_blocking=True)
        wait: Callable[[], None] = self._stream.record_event().synchronize
        return wait

    def drain(self) -> None:
        self._stream.synchronize()


def _link_to(device: torch.device) -> _Link:
    return _CudaLink(device) if device.type == "cuda" else _Link()


def _no_wait() -> None:
    pass


@dataclass
class _Stage:
    """Host memory on its way to a device."""

    memory: torch.Tensor | None = None
    wait: Callable[[], None] = _no_wait


_stages: dict[torch.device, queue.SimpleQueue[_Stage]] = {}


def _stages_of(device: torch.device) -> queue.SimpleQueue[_Stage]:
    """First in, first out: the next stage is the one whose copy has had the most time."""
    if device not in _stages:
        stages: queue.SimpleQueue[_Stage] = queue.SimpleQueue()
        for _ in range(_STAGES):
            stages.put(_Stage())
        _stages.setdefault(device, stages)
    return _stages[device]


@functools.cache
def _checked_kernel(device: torch.device) -> Callable[..., bool] | None:
    """The Triton kernel, if it gives the CPU's bits on this device."""
    # A mean and a std that are not powers of two expose a fused multiply-add.
    distribution, key, offset = Normal(0.1, 0.3), derive_key(0, "", 0), 2**34 - 4096
    expected = np.empty(8192, FLOAT32)
    kernel.draw(distribution, key, expected, offset, (1,))
    try:
        from hyperinit.platforms.torch.triton_kernel import draw

        actual = torch.zeros(expected.shape, dtype=torch.float32, device=device)
        draw(distribution, key, actual, offset, (1,))
        if actual.cpu().numpy().tobytes() == expected.tobytes():
            return draw
        cause = "the Triton kernel does not give the CPU's bits there. Please report this"
    except Exception as error:  # Triton may be absent, or lack a compiler or support for this GPU.
        cause = f"Triton cannot be used ({error!r}). Install the one that PyTorch asks for"
    warn(
        f"Random weights for {device} are drawn on the host and copied, which gives the same "
        f"values more slowly, because {cause}."
    )
    return None

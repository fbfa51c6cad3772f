"""hyperinit against PyTorch on a GPU: ``python benchmarks/gpu.py``.

The contenders take turns in one process, after a round that compiles and warms the caches.
The target for drawing is at most 1.5 times PyTorch's time.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

import hyperinit
from hyperinit.core.dtypes import as_dtype
from hyperinit.core.layout import boxes
from hyperinit.core.random.stream import Normal, derive_key
from hyperinit.platforms.torch.accelerator import AcceleratorBuffer

Contender = Callable[[], object]
STD = 0.02


def build(layers: int, dtype: torch.dtype) -> nn.Module:
    """The linear layers of Llama 3 8B: 218 million parameters in each block."""
    shapes = [(4096, 4096), (4096, 1024)] * 2 + [(4096, 14336)] * 2 + [(14336, 4096)]
    return nn.ModuleList(nn.Linear(*shape, bias=False, dtype=dtype) for shape in shapes * layers)


def initialize(model: nn.Module) -> nn.Module:
    for weight in model.parameters():
        nn.init.normal_(weight, std=STD)
    return model


def drawing(device: torch.device, dtype: torch.dtype, width: int) -> tuple[Contender, Contender]:
    """One shard, ``width`` of 4096 columns wide, in memory that exists already."""
    shape = (2**28 // width, width)
    buffer = AcceleratorBuffer(shape, as_dtype(dtype), device)

    def ours() -> None:
        if not buffer.draw(boxes.whole(shape), Normal(0, STD), derive_key(0, "", 0), 0, (4096, 1)):
            raise SystemExit("The Triton kernel does not run here: see the warning above.")

    return ours, lambda: buffer.tensor.normal_(std=STD)


def filling(device: torch.device, dtype: torch.dtype, layers: int) -> tuple[Contender, Contender]:
    def ours() -> nn.Module:
        with hyperinit.init_empty_weights(backend="torch"):
            model = initialize(build(layers, dtype))
        return hyperinit.materialize(model, seed=0, device=device, progress=False)

    def theirs() -> nn.Module:
        with torch.device("meta"):
            model = build(layers, dtype)
        return initialize(model.to_empty(device=device))

    return ours, theirs


def loading(device: torch.device, path: Path, layers: int) -> tuple[Contender, Contender]:
    with torch.device("meta"):
        saved = build(layers, torch.bfloat16)
    save_file(initialize(saved.to_empty(device=device)).state_dict(), path)

    def ours() -> None:
        with hyperinit.init_empty_weights(backend="torch"):
            model = build(layers, torch.bfloat16)
        hyperinit.load(model, path, device=device, progress=False)

    def theirs() -> None:
        with torch.device("meta"):
            model = build(layers, torch.bfloat16)
        model.load_state_dict(load_file(path, device=str(device)), assign=True)

    return ours, theirs


def race(job: str, contenders: tuple[Contender, Contender], rounds: int) -> None:
    times: tuple[list[float], list[float]] = ([], [])
    for _ in range(1 + rounds):
        for contender, taken in zip(contenders, times, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            contender()
            torch.cuda.synchronize()
            taken.append(1000 * (time.perf_counter() - start))
    ours, theirs = (taken[1:] for taken in times)
    cells = (f"{statistics.median(t):.2f} ({min(t):.2f} to {max(t):.2f})" for t in (ours, theirs))
    ratio = statistics.median(ours) / statistics.median(theirs)
    print(f"| {job} | {' | '.join(cells)} | {ratio:.2f} | {times[0][0]:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        print("There is no GPU here, so nothing was measured.")
        return
    device = torch.device("cuda", torch.cuda.current_device())
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: median (range) in ms\n")
    print("| Job | hyperinit | PyTorch | Ratio | hyperinit's first round |\n|---|---|---|---|---|")
    for dtype in (torch.float32, torch.bfloat16):
        name = as_dtype(dtype).name
        race(f"draw rows, {name}", drawing(device, dtype, 4096), options.rounds)
        race(f"draw 256 columns, {name}", drawing(device, dtype, 256), options.rounds)
        race(f"build and fill, {name}", filling(device, dtype, options.layers), options.rounds)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        race("load, warm cache", loading(device, path, options.layers), options.rounds)


if __name__ == "__main__":
    main()

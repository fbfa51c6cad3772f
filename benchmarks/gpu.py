"""Tests and measures hyperinit on this machine's accelerator: ``python -m benchmarks.gpu``.

It needs PyTorch and pytest, and no network. Without an accelerator it takes the same steps on a
simulated one, whose figures mean nothing. Contenders take turns in one process, after a round
that compiles and warms the caches.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from torch import nn

import hyperinit
from hyperinit.core.dtypes import as_dtype
from hyperinit.core.random.stream import Normal, derive_key
from hyperinit.platforms.torch import accelerator

ROOT = Path(__file__).parent.parent
STD = 0.02
MIB = 2**20


class Bench:
    def __init__(self, rounds):
        self.is_real, self.rounds = torch.accelerator.is_available(), rounds
        if self.is_real:
            self.device = torch.device(torch.accelerator.current_accelerator().type, 0)
        else:
            from tests.devices import simulated

            self.device = simulated.install()
        self.api = torch.get_device_module(self.device)
        # The linear layers of four blocks of Llama 3 8B: 872 million parameters.
        self.width, self.layers = (4096, 4) if self.is_real else (64, 1)

    def build(self, dtype):
        width, narrow, wide = self.width, self.width // 4, self.width * 7 // 2
        shapes = [(width, width), (width, narrow), (width, wide)] * 2 + [(wide, width)]
        layers = (nn.Linear(*shape, bias=False, dtype=dtype) for shape in shapes * self.layers)
        return nn.ModuleList(layers)

    def deferred(self, dtype):
        with hyperinit.init_empty_weights(backend="torch"):
            return initialize(self.build(dtype))

    def filled(self, dtype, device=None):
        model = self.deferred(dtype)
        return hyperinit.materialize(model, seed=0, device=device or self.device, progress=False)

    def race(self, *contenders):
        """Each one's median time."""
        times = [[] for _ in contenders]
        for _ in range(1 + self.rounds):
            for contender, taken in zip(contenders, times, strict=True):
                self.api.synchronize()
                start = time.perf_counter()
                contender()
                self.api.synchronize()
                taken.append(time.perf_counter() - start)
        return [statistics.median(taken[1:]) for taken in times]

    def bits(self, dtype):
        ours, expected = self.filled(dtype), self.filled(dtype, "cpu")
        pairs = zip(ours.parameters(), expected.parameters(), strict=True)
        return all(torch.equal(mine.cpu(), theirs) for mine, theirs in pairs)

    def kernel(self, dtype):
        shape, key = (32 * self.width**2,), derive_key(0, "weight", 0)
        buffer = accelerator.AcceleratorBuffer(shape, as_dtype(dtype), self.device)
        draw = partial(buffer.draw, (range(*shape),), Normal(0, STD), key, 0, (1,))
        if not draw():
            return "this device has no kernel"
        return self.ratio(draw, lambda: buffer.tensor.normal_(0, STD))

    def ratio(self, *contenders):
        ours, plain = self.race(*contenders)
        return f"{ours / plain:.2f} ({1000 * ours:.1f} against {1000 * plain:.1f} ms)"

    def fill(self, dtype):
        def theirs():
            with torch.device("meta"):
                model = self.build(dtype)
            initialize(model.to_empty(device=self.device))

        return self.ratio(lambda: self.filled(dtype), theirs)

    def load(self, path):
        saved = self.filled(torch.bfloat16, "cpu").state_dict()
        torch.save(saved, path)
        pinned = [each.pin_memory() if self.is_real else each for each in saved.values()]
        ours, plain = self.race(
            lambda: hyperinit.load(self.deferred(torch.bfloat16), path, device=self.device),
            lambda: [each.to(self.device, non_blocking=True) for each in pinned],
        )
        size = sum(each.nbytes for each in pinned) / 2**30
        return f"{plain / ours:.0%} ({size / ours:.1f} against {size / plain:.1f} GiB/s)"

    def peak(self):
        if not self.is_real:
            return "not measured"
        self.api.reset_peak_memory_stats()
        before = self.api.memory_allocated()
        held = sum(each.nbytes for each in self.filled(torch.bfloat16).parameters())
        return f"{(self.api.max_memory_allocated() - before - held) / MIB:.0f} MiB"


def initialize(model):
    for weight in model.parameters():
        nn.init.normal_(weight, std=STD)
    return model


def run_tests():
    """In a process of their own, and without the suite's other requirements."""
    command = [sys.executable, "-m", "pytest", "-q", "--confcutdir=tests/devices", "tests/devices"]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, timeout=360)
    print(done.stdout, file=sys.stderr)
    return not done.returncode, done.stdout.splitlines()[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("build/gpu.md"), help="the report")
    options = parser.parse_args()
    passed, tests = run_tests()
    bench, rows = Bench(options.rounds), [("Device tests", tests, "all pass")]
    accelerator._WORTH_STARTING = 0  # The kernel is what is measured, from the first value on.
    for dtype in (torch.float32, torch.bfloat16):
        name, is_equal = str(dtype).removeprefix("torch."), bench.bits(dtype)
        passed = passed and is_equal
        rows.append((f"The CPU's bits, {name}", "equal" if is_equal else "**different**", "equal"))
        rows.append(
            (f"Kernel alone, {name}: time, relative to `normal_`", bench.kernel(dtype), 1.5)
        )
        rows.append(
            (f"Build and fill, {name}: time, relative to `normal_`", bench.fill(dtype), 1.5)
        )
    with tempfile.TemporaryDirectory() as folder:
        rate = bench.load(Path(folder, "model.pt"))
    rows.append(("Load, warm cache: rate, relative to a pinned copy", rate, "80%"))
    rows.append(("Fill: peak device memory above the weights", bench.peak(), ""))

    machine = bench.api.get_device_name() if bench.is_real else "A simulated device"
    lines = [f"{machine}, PyTorch {torch.__version__}, medians of {options.rounds} rounds:", ""]
    lines += ["| Measure | Result | Target |", "|---|---|---|"]
    lines += [f"| {' | '.join(map(str, row))} |" for row in rows]
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text("\n".join(lines) + "\n")
    print(*lines, sep="\n")
    sys.exit(not passed)


if __name__ == "__main__":
    main()

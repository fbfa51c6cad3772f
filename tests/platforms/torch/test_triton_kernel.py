"""The GPU kernel without a GPU: run in Triton's interpreter, and compiled ahead of time."""

import inspect
import math
import re

import numpy as np
import pytest
import torch

from hyperinit.core.dtypes import as_dtype
from hyperinit.core.layout import boxes
from hyperinit.core.random import kernel
from hyperinit.core.random.stream import Normal, TruncatedNormal, Uniform, derive_key

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402
from triton.runtime.interpreter import InterpretedFunction  # noqa: E402

from hyperinit.platforms.torch import accelerator, triton_kernel  # noqa: E402

KEY = derive_key(0, "weight", 0)
KERNEL = triton_kernel._draw
H100, MI300 = GPUTarget("cuda", 90, 32), GPUTarget("hip", "gfx942", 64)


@pytest.fixture
def interpreted(monkeypatch):
    monkeypatch.setattr(triton_kernel, "_draw", InterpretedFunction(KERNEL.fn))


def assert_draws_the_cpus_bits(distribution, whole, cut, offset, strides, key=KEY):
    """``cut`` picks the same view from a tensor and an array, so stray writes show too."""
    expected = np.zeros(whole.shape, as_dtype(whole.dtype))
    kernel.draw(distribution, key, cut(expected), offset, strides)
    with np.errstate(all="ignore"):
        assert triton_kernel.draw(distribution, key, cut(whole), offset, strides)
    assert whole.reshape(-1).view(torch.uint8).numpy().tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "distribution",
    [
        Uniform(-0.1, 0.3),
        Uniform(1, 1 + 3e-7),
        Normal(0.1, 0.02),
        Normal(0, 1e-39),
        Normal(0, 3e38),
        Normal(1 + 2**-8, 0),  # a tie in bfloat16
        TruncatedNormal(0, 1, -2, 2),
        TruncatedNormal(0, 1, 5, math.inf),
    ],
    ids=str,
)
def test_every_distribution_and_dtype(interpreted, distribution, dtype):
    key = derive_key(0, str(distribution), 0)
    whole = torch.zeros(2048, dtype=dtype)
    assert_draws_the_cpus_bits(distribution, whole, lambda a: a, 2**34 - 1024, (1,), key)


@pytest.mark.parametrize(
    ("shape", "cut", "offset", "strides"),
    [
        pytest.param((3,), lambda a: a[1, ...], 7, (), id="scalar"),
        pytest.param((3, 4), lambda a: a[:0], 0, (4, 1), id="empty"),
        pytest.param((50, 43), lambda a: a[1:-1], 2**32 - 45, (43, 1), id="rows"),
        pytest.param((37, 80), lambda a: a[1:-1, 4:-4], 2**40, (2**31, 1), id="aligned-columns"),
        pytest.param((37, 70), lambda a: a[1:-1, 3:-4], 3, (4097, 1), id="odd-columns"),
        pytest.param((2, 8195), lambda a: a[:, 1:], 2, (9001, 1), id="long-rows"),
        pytest.param((40, 3), lambda a: a[:, 1:2], 5, (11, 1), id="one-column"),
        pytest.param((20, 36), lambda a: a.T, 0, (20, 1), id="transposed"),
        pytest.param((5, 9), lambda a: a[:, ::2], 1, (100, 3), id="stepped"),
        pytest.param((6, 8), lambda a: a, 4, (0, 1), id="broadcast"),
        pytest.param((3, 4, 2, 8), lambda a: a[:, 1:3], 8, (640, 32, 8, 1), id="planes"),
        pytest.param((40,), lambda a: a, 3596464579 - 20, (1,), id="top-of-the-tail"),
        pytest.param((40,), lambda a: a, 6647002295 - 20, (1,), id="bottom-of-the-tail"),
    ],
)
def test_every_kind_of_box(interpreted, shape, cut, offset, strides):
    assert_draws_the_cpus_bits(Normal(0, 1), torch.zeros(shape), cut, offset, strides)


def test_rare_dtypes_and_boxes_are_left_to_the_host(interpreted):
    for out, strides in [
        (torch.zeros(4, dtype=torch.float64), (1,)),
        (torch.zeros(2, 2, 2, 2), (27, 9, 3, 1)),
    ]:
        assert not triton_kernel.draw(Normal(0, 1), KEY, out, 0, strides)
        assert not out.any()


def test_the_kernel_passes_the_first_use_check_and_fills_a_box_of_a_buffer(
    interpreted, monkeypatch
):
    monkeypatch.setattr(accelerator._Link, "runs_triton", True)
    monkeypatch.setattr(accelerator, "_WORTH_A_KERNEL", 1)
    monkeypatch.setattr(accelerator, "_WORTH_STARTING", 1)
    monkeypatch.setattr(accelerator, "_checked_kernel", accelerator._checked_kernel.__wrapped__)
    buffer = accelerator.AcceleratorBuffer((6, 8), as_dtype("float32"), torch.device("cpu"))
    buffer.tensor.zero_()
    box, expected = (range(1, 6, 2), range(2, 7)), np.zeros((6, 8), np.float32)
    assert buffer.draw(box, Normal(0, 1), KEY, 9, (50, 1))
    kernel.draw(Normal(0, 1), KEY, expected[boxes.index_of(box)], 9, (50, 1))
    assert np.array_equal(buffer.tensor.numpy(), expected)


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Compile what `triton_kernel.draw` launches, with Triton's own binding of the arguments."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def compile_for(target, distribution, out, offset, strides):
        launches = []

        class Recorder:
            def __getitem__(self, grid):
                return lambda *args, **kwargs: launches.append((args, kwargs))

        monkeypatch.setattr(triton_kernel, "_draw", Recorder())
        assert triton_kernel.draw(distribution, KEY, out, offset, strides)
        [(args, kwargs)] = launches
        backend = triton.compiler.make_backend(target)
        signature = inspect.signature(KERNEL.fn)
        bind = triton.runtime.jit.create_function_from_signature(signature, KERNEL.params, backend)
        bound, specialization, options = bind(*args, **kwargs)
        options, types, constants, hints = KERNEL._pack_args(
            backend, kwargs, bound, specialization, options
        )
        source = ASTSource(KERNEL, types, constants, hints)
        return triton.compile(source, target, options.__dict__).asm

    return compile_for


def float_instructions(ptx):
    return set(re.findall(r"^\s*(?!ld\.|st\.|mov\.)([a-z][\w.]*\.b?f\d\d[\w.]*)\s", ptx, re.M))


@pytest.mark.parametrize(
    ("distribution", "dtype", "offset", "strides"),
    [
        (Normal(0, 1), torch.float32, 0, (256, 1)),
        (Normal(0, 1), torch.bfloat16, 2**40, (4096, 1)),
        (Uniform(0, 1), torch.float16, 1, (257, 1)),
    ],
)
def test_nvidia_code_has_only_exact_float_operations(
    compiled, distribution, dtype, offset, strides
):
    code = compiled(H100, distribution, torch.empty(64, 256, dtype=dtype), offset, strides)
    exact = {"add.rn.f32", "sub.rn.f32", "mul.rn.f32", "min.f32", "max.f32", "cvt.rn.f32.s32"}
    exact |= {"abs.f32", "cvt.rn.f16.f32", "cvt.rn.f16x2.f32"}
    # The assembler may fuse an add and a mul unless they name their rounding.
    assert {"add.rn.f32", "mul.rn.f32"} <= float_instructions(code["ptx"]) <= exact
    assert code["cubin"]
    assert ("st.global.v" in code["ptx"]) == (offset % 4 == 0)


def test_that_check_would_notice_fusion(compiled, monkeypatch):
    monkeypatch.setitem(triton_kernel.OPTIONS, "enable_fp_fusion", True)
    code = compiled(H100, Uniform(0, 1), torch.empty(64), 0, (1,))
    assert "fma.rn.f32" in float_instructions(code["ptx"])


def test_amd_code_fuses_nothing(compiled):
    code = compiled(MI300, Normal(0, 1), torch.empty(64), 0, (1,))["amdgcn"]
    assert re.search(r"v_(pk_)?mul_f32", code)
    assert not re.search(r"v_(pk_)?(fma|mac|mad)\w*_f(32|16)", code)

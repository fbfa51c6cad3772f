"""Skips the tests whose plain construction an older Paddle cannot do, or gets wrong."""

import re

import paddle
import pytest

from tests.platforms.paddle.models import VERSION

# The first version that runs a test, what the older ones lack, and a pattern for the test's name.
NEEDS = [
    ((3, 2), "nn.Parameter", "views_follow|overlapping_param|other_dtypes|subclasses_of|nn.Param"),
    ((3, 2), "nn.Parameter", "never_written_becomes"),
    ((3, 2), "nn.init", r"global_initialiser|nn\.init\."),
    ((3, 2), "PyTorch's spellings", r"narrowing|out=w|device=w|\.copy_\(|paddle\.Tensor\(64"),
    ((3, 2), "saving safetensors", r"model\.safetensors"),
    ((3, 2), "set_value through a strided view", r"w\[:, 1\]\.set_value"),
    ((3, 2), "rounding to the nearest float16", r"casting_keeps|rounds_as_paddle_does\[float16"),
    ((3, 2), "rounding to the nearest float16", r"paddles_bits\[Constant-float16"),
    ((3, 2), "a pipeline that lets go of other stages' layers", "a_stage_of_given_layers"),
    ((3, 3), "a padding row under LazyGuard", "lazy_guard_gets|lazy_guard_then"),
    ((3, 3), "paddle.compat", r"stand_in_is_not_taken|roles_follow|compat\.Multihead"),
]


def pytest_runtest_setup(item):
    for first, lacking, pattern in NEEDS:
        if first > VERSION and re.search(pattern, item.name):
            pytest.skip(f"Paddle {paddle.__version__} lacks {lacking}.")

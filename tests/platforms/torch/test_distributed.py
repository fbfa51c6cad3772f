"""Real gloo ranks. The checks are in llama_ranks.py."""

import functools
import json
import re

import pytest

from tests.platforms.torch import llama_ranks
from tests.ranks import run_ranks


@functools.cache
def outcomes(world_size):
    outputs = run_ranks(llama_ranks.__file__, world_size)
    return [json.loads(re.search("^OUTCOMES (.*)", output, re.MULTILINE)[1]) for output in outputs]


@pytest.mark.parametrize(
    ("world_size", "check"),
    [(size, check.__name__) for size, checks in llama_ranks.CHECKS.items() for check in checks],
)
def test_on_real_ranks(world_size, check):
    for rank, outcome in enumerate(outcomes(world_size)):
        assert outcome[check] == "passed", f"rank {rank}: {outcome[check]}"

"""Real ranks on NCCL: one for each GPU, up to two. Without a GPU, two run on the CPU."""

import pytest
import torch

from tests.devices import fsdp_ranks
from tests.ranks import results, run_ranks


@pytest.fixture(scope="module")
def outputs():
    ranks = min(torch.cuda.device_count() or 2, 2)
    loopback = {"NCCL_SOCKET_IFNAME": "lo"}
    return run_ranks(fsdp_ranks.__file__, ranks, env_of=lambda rank: loopback, timeout=180)


@pytest.mark.parametrize("check", fsdp_ranks.CHECKS)
def test_fsdp_trains_from_the_cpus_bits(outputs, check):
    results(outputs, check)

from contextlib import suppress

import pytest
from mindspore import Tensor, ops


@pytest.fixture(scope="session", autouse=True)
def _past_mindspores_first_error():
    """With NumPy 2, the first operator of a process that probes NumPy raises, once."""
    with suppress(SystemError):
        ops.mul(Tensor([1.0]), 2)

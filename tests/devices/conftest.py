"""These tests run on the machine's accelerator, or else on a simulated one.

That one stays in the process, so they run only when named: ``pytest tests/devices``.
"""

import pytest
import torch


@pytest.fixture(scope="session")
def device():
    if torch.accelerator.is_available():
        return torch.device(torch.accelerator.current_accelerator().type, 0)
    from tests.devices import simulated

    return simulated.install()


@pytest.fixture
def default_device(device):
    torch.set_default_device(device)
    yield device
    torch.set_default_device(None)

"""The conformance suite, with an accelerator as the default device."""

import pytest
import torch

from tests.platforms.torch import test_conformance as on_cpu


@pytest.mark.usefixtures("default_device")
class TestOnDevice(on_cpu.TestTorch):
    def add_buffer(self, model, name, values):
        model.register_buffer(name, torch.tensor(values))

    def forward(self, layer, inputs):
        return layer(torch.tensor(inputs))

    def to_numpy(self, tensor):
        return tensor.detach().cpu().numpy()

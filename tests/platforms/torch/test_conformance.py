from functools import partial

import torch
from torch import nn

from hyperinit.testing import ConformanceSuite


class TestTorch(ConformanceSuite):
    backend = "torch"

    def model(self):
        return nn.Module()

    def parameter(self, shape, initializer):
        fill = {
            "constant": partial(nn.init.constant_, val=0.25),
            "uniform": partial(nn.init.uniform_, a=-1, b=3),
            "normal": partial(nn.init.normal_, mean=1, std=2),
            "truncated_normal": partial(nn.init.trunc_normal_, mean=1, std=0.5, a=0, b=2),
            "xavier_uniform": nn.init.xavier_uniform_,
            "orthogonal": nn.init.orthogonal_,
        }[initializer]
        return fill(nn.Parameter(torch.empty(shape)))

    def add_buffer(self, model, name, values):
        model.register_buffer(name, torch.from_numpy(values))

    def linear(self, inputs, outputs):
        return nn.Linear(inputs, outputs)

    def batch_norm(self, features):
        return nn.BatchNorm1d(features)

    def forward(self, layer, inputs):
        return layer(torch.from_numpy(inputs))

    def assign(self, tensor, values):
        with torch.no_grad():
            tensor.copy_(torch.from_numpy(values))

    def multiply(self, tensor, factor):
        return tensor * factor

    def to_numpy(self, tensor):
        return tensor.detach().numpy()

    def seed(self, seed):
        torch.manual_seed(seed)

"""Small PyTorch models. Import this inside tests, since it needs PyTorch."""

import torch
from torch import nn

from hyperinit import init_empty_weights

TOKENS = torch.tensor([[1, 9, 4], [7, 0, 2]])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(6), nn.Linear(6, 8), nn.Linear(8, 6)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Language(nn.Module):
    """Its 10 and 6 rows are uneven on four ranks."""

    def __init__(self, vocabulary=10):
        super().__init__()
        self.embed = nn.Embedding(vocabulary, 6)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(6, vocabulary, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("offset", torch.rand(6))
        self.register_buffer("table", 1 + torch.arange(6) / 5, persistent=False)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens) * self.table + self.offset))


def trained(seed=0):
    """A real model, in which no tensor has its initial values."""
    torch.manual_seed(seed)
    model = Language()
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    return model


def deferred(build=Language, *args, include_buffers=False):
    with init_empty_weights(include_buffers):
        return build(*args)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)

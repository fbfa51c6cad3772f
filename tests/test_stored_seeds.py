"""Seeds that users have stored give these weights for ever. Never change a digest.

The kernel's own golden values cover single draws. These cover the way from a model's code to
them: which recipe an operation becomes, and how draws are named and numbered.
"""

import copy
import hashlib

import numpy as np
import pytest

import hyperinit


def on_torch():
    import torch
    from torch import nn

    model, layer = nn.Module(), nn.Linear(5, 6)
    model.embed = nn.Embedding(6, 5, padding_idx=2)
    model.layers = nn.ModuleList([layer, copy.deepcopy(layer), nn.Conv1d(2, 3, 4), nn.GRU(2, 3)])
    model.head = nn.Linear(5, 6)
    model.head.weight = model.embed.weight
    fused = torch.cat([torch.randn(2, 5), torch.rand(3, 5), torch.randn(2, 5)])
    redrawn = nn.init.xavier_normal_(torch.rand(6, 5))
    nn.init.trunc_normal_(redrawn[4:], std=0.3, a=-0.2, b=1)
    model.extra = nn.ParameterList(
        [
            *torch.randn(6, 5).chunk(2),
            fused[3:].clone(),
            redrawn,
            torch.empty(4, 5).uniform_(-0.9, 0.9).erfinv_().mul_(0.3).add_(0.1).clamp_(-0.2, 0.4),
            torch.sub(torch.randn(5, 4).T / 3, torch.randn(5), alpha=0.7),
        ]
    )
    return model


def on_paddle():
    import paddle
    from paddle import nn

    layer, init = nn.Linear(5, 6), nn.initializer
    layers = [nn.Embedding(6, 5, padding_idx=2), layer, copy.deepcopy(layer), nn.Conv1D(2, 3, 4)]
    for each in (init.KaimingUniform(), init.XavierNormal(), init.TruncatedNormal(0.1, 0.3)):
        layers.append(nn.Linear(5, 6, paddle.ParamAttr(initializer=each)))
    with paddle.no_grad():
        layers[-1].weight[3:] = (paddle.randn([2, 6]) * 0.3 + 0.1).clip(-0.2, 0.4)
    return nn.LayerList([*layers, nn.GRUCell(2, 3)])


def on_mindspore():
    from mindspore import nn, ops

    layer = nn.Dense(5, 6)
    layers = [nn.Embedding(6, 5, padding_idx=2), layer, copy.deepcopy(layer), nn.Conv1d(2, 3, 4)]
    layers += [nn.Dense(5, 6, each) for each in ("he_normal", "xavier_uniform", "truncatednormal")]
    layers[-1].weight[3:] = (ops.randn(3, 5) * 0.3 + 0.1).clamp(-0.2, 0.4)
    return nn.CellList([*layers, nn.GRUCell(2, 3)])


@pytest.mark.parametrize(
    ("backend", "build", "digest"),
    [
        pytest.param(backend, build, digest, marks=pytest.mark.backend(backend), id=backend)
        for backend, build, digest in [
            ("torch", on_torch, "d9138d4f1cefa4464ef7353f58ce6663"),
            ("paddle", on_paddle, "a2f081ef0dbe579f88a095f1eb56c222"),
            ("mindspore", on_mindspore, "f48f28047516c0e9bbc78abd3816b2a5"),
        ]
    ],
)
def test_a_seed_keeps_its_weights(backend, build, digest):
    model = hyperinit.init_empty_weights(backend=backend)(build)()
    weights = hyperinit.materialize(model, seed=2026).state_dict()
    values = np.concatenate([np.ravel(weights[name].tolist()) for name in sorted(weights)])
    assert hashlib.sha256(values.astype("<f4").tobytes()).hexdigest()[:32] == digest

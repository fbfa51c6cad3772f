"""A shortcut must record what the dispatcher's recorder would."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from hyperinit import Mesh, Shard, ShardPlan, init_empty_weights, materialize
from hyperinit.platforms.torch import shortcuts
from hyperinit.platforms.torch.recorder import Recorder


def layers():
    model = nn.Sequential(nn.Linear(6, 4), nn.Conv1d(2, 4, 3, dtype=torch.half), nn.LayerNorm(4))
    nn.init.normal_(model[0].bias, 1, 2)
    return model


def views():
    model = nn.Sequential(nn.Linear(6, 4), nn.Linear(6, 4))
    nn.init.kaiming_uniform_(model[0].weight.data.T[1:], mode="fan_out")
    model[0].weight.data[:, 2].fill_(0.1)
    model[1].weight = nn.Parameter(nn.init.uniform_(torch.zeros(24)).view(4, 6))
    model.register_buffer("table", torch.ones(4).fill_(3) * 2)
    return model


def chunks():
    model, table = layers(), torch.ones(4, 2)
    model.register_buffer("half_table", table.chunk(2)[1])
    table.view(-1).narrow(0, 3, 3).fill_(5)
    model[0].weight.detach().split(1, dim=1)[2].zero_()
    with torch.device("meta"):
        return model.append(nn.LayerNorm(4)).append(nn.Linear(2, 2))


@pytest.mark.parametrize("build", [layers, views, chunks])
def test_the_weights_are_the_same_without_shortcuts(build, monkeypatch):
    def weights():
        local = ShardPlan(Mesh(tp=2), {"1.weight": Shard(0)}, rank=1, local=True)
        models = (init_empty_weights(backend="torch")(build)() for _ in range(2))
        return [materialize(next(models), seed=0, plan=plan).state_dict() for plan in (None, local)]

    quick = weights()
    monkeypatch.setattr(shortcuts, "take", lambda *_: None)
    torch.testing.assert_close(quick, weights(), rtol=0, atol=0)


def test_usual_layers_never_reach_the_dispatcher(monkeypatch):
    monkeypatch.setattr(Recorder, "_record", lambda _, call, __: pytest.fail(call.op.name))
    with init_empty_weights(backend="torch"):
        assert all(weight.is_meta for weight in layers().parameters())


def test_another_mode_still_sees_every_operator():
    seen = []

    class Watcher(TorchDispatchMode):
        @classmethod
        def _should_skip_dynamo(cls):
            return False

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    with init_empty_weights(backend="torch"), Watcher():
        nn.init.normal_(torch.empty(2))
    assert seen == ["empty", "normal_"]


def test_a_write_that_autograd_forbids_still_fails():
    with init_empty_weights(backend="torch"), pytest.raises(RuntimeError, match="leaf Variable"):
        nn.Linear(2, 2).weight.zero_()

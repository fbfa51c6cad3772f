"""Model code that seeds its own draws."""

import threading

import pytest
import torch
from torch import nn

from hyperinit import HyperinitWarning, init_empty_weights, materialize

TABLES = {
    "randn": lambda: torch.randn(300, 300),
    "randperm": lambda: torch.randperm(9),
    "orthogonal": lambda: nn.init.orthogonal_(torch.empty(4, 4)),
    "truncated": lambda: nn.init.trunc_normal_(torch.empty(4, 4)),
}


class Projected(nn.Module):
    def __init__(self, table, seed=torch.manual_seed):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            seed(7)
            self.register_buffer("table", table(), persistent=False)
        self.noise = nn.Parameter(torch.randn(4))


def deferred(build, *args):
    with init_empty_weights(backend="torch"):
        return build(*args)


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize(
    ("before", "seed"), [(7, torch.manual_seed), (0, torch.default_generator.manual_seed)]
)
def test_a_draw_in_a_seeded_fork_has_that_seeds_values(table, before, seed):
    torch.manual_seed(before)
    first, second = (materialize(deferred(Projected, TABLES[table], seed), seed=n) for n in (0, 1))
    assert torch.equal(first.table, Projected(TABLES[table]).table)
    assert not torch.equal(first.noise, second.noise)


def test_a_script_that_forks_around_its_model_keeps_our_weights():
    def script():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(7)
            return nn.ParameterList([torch.randn(4)])

    expected = materialize(deferred(lambda: nn.ParameterList([torch.randn(4)])), seed=0)
    assert torch.equal(materialize(deferred(script), seed=0)[0], expected[0])


def test_a_fork_without_a_seed_follows_ours():
    model = deferred(Projected, TABLES["randn"], lambda seed: None)
    assert model.table.is_meta


@pytest.mark.parametrize("initialize", [nn.init.normal_, nn.init.trunc_normal_])
def test_an_own_seed_for_a_parameter_is_ignored_with_a_warning(initialize):
    def build(generator):
        layer = nn.Linear(4, 4)
        initialize(layer.weight, generator=generator)
        return layer

    with pytest.warns(HyperinitWarning, match="is ignored"):
        ours = deferred(build, torch.Generator())
    expected = materialize(deferred(build, None), seed=0).weight
    assert torch.equal(materialize(ours, seed=0).weight, expected)


@pytest.mark.parametrize("initialize", [nn.init.orthogonal_, lambda w: nn.init.sparse_(w, 0.5)])
def test_an_idle_thread_changes_no_replayed_weight(initialize):
    def weight():
        with init_empty_weights(backend="torch"):
            initialize((layer := nn.Linear(4, 4)).weight)
        return materialize(layer, seed=0).weight

    alone, done = weight(), threading.Event()
    threading.Thread(target=done.wait, daemon=True).start()
    assert torch.equal(weight(), alone)
    done.set()

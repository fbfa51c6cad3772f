"""Code in a block is recorded on top of a checkpoint. The oracle is plain PyTorch."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

from hyperinit import (
    HyperinitWarning,
    Mesh,
    Shard,
    ShardPlan,
    init_empty_weights,
    load,
    materialize,
    summary,
)
from hyperinit.checkpoint.io.ranges import FileRange

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.backend("torch")


def network():
    layers = {"embed": nn.Embedding(8, 4), "body": nn.Linear(4, 4), "norm": nn.BatchNorm1d(4)}
    return nn.ModuleDict(layers)


def adapt(model):
    """Norms as DoRA takes them, a copy, arithmetic and a grown vocabulary."""
    model.magnitude = nn.Parameter(model.body.weight.detach().norm(dim=1))
    model.twin = copy.deepcopy(model.body)
    model.twin.weight.data.mul_(0.3).add_(1)
    grown = nn.Embedding(12, 4, dtype=model.embed.weight.dtype)
    grown.weight.data[:8] = model.embed.weight.data
    grown.weight.data[8:] = model.embed.weight.data.mean(0)
    model.embed = grown
    return model


@pytest.fixture
def saved(tmp_path):
    model = network()
    model.norm(torch.rand(3, 4))
    torch.save(model.state_dict(), tmp_path / "model.pt")
    return model


def assert_equal(model, expected):
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("one_block", [False, True])
def test_later_code_sees_the_stored_values(saved, tmp_path, monkeypatch, one_block, dtype):
    with monkeypatch.context() as reading:
        reading.delattr(FileRange, "_copy")
        with init_empty_weights():
            model = network().to(dtype)
            if one_block:
                load(model, tmp_path, defer=True)
                adapt(model)
        if not one_block:
            load(model, tmp_path, defer=True)
            init_empty_weights()(adapt)(model)
        assert "model.pt" in str(summary(model))
    expected = adapt(saved.to(dtype)).state_dict()
    stage = materialize(copy.deepcopy(model), plan=ShardPlan(Mesh(tp=2), {"embed.*": Shard(0)}, 1))
    assert_equal(materialize(model), expected)
    assert_equal(stage, {**expected, "embed.weight": expected["embed.weight"][6:]})


def test_the_other_order_warns(saved, tmp_path):
    with init_empty_weights():
        model = adapt(network())
    with pytest.warns(
        HyperinitWarning, match="'magnitude' was computed or copied from 'body.weight'"
    ):
        load(model, tmp_path, missing="init", mismatched="overlap", seed=0)


@pytest.mark.parametrize("way", ["materialize", "load", "defer"])
def test_a_model_that_is_filled_under_inference_mode_trains(saved, tmp_path, way):
    model = init_empty_weights()(network)()
    with torch.inference_mode():
        if way != "materialize":
            load(model, tmp_path, defer=way == "defer")
        materialize(model)
    model.norm(model.body(model.embed(torch.arange(3)))).square().sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert not any(each.is_inference() for each in model.state_dict().values())
    assert model.body.weight.grad.any()


def test_four_threads_load_one_model(saved, tmp_path):
    for _ in range(5):
        model = init_empty_weights()(network)()
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(load, [model] * 4, [tmp_path] * 4))
        assert_equal(model, saved.state_dict())

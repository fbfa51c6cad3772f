"""A deferred model meets accelerate's own loader."""

import pytest

import hyperinit

pytestmark = pytest.mark.backend("torch")
torch = pytest.importorskip("torch")
nn = torch.nn


def network():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[0].register_buffer("noise", torch.randn(4), persistent=False)
    return model


def deferred():
    with hyperinit.init_empty_weights():
        return network()


@pytest.fixture
def saved(tmp_path):
    from safetensors.torch import save_model

    model = network()
    save_model(model, tmp_path / "model.safetensors")
    return model, str(tmp_path / "model.safetensors")


def dispatched(*args, **options):
    import accelerate

    return accelerate.load_checkpoint_and_dispatch(deferred(), *args, **options)


def test_accelerate_dispatches_a_model_with_a_random_buffer(saved):
    original, path = saved
    model = dispatched(path, {"": "cpu"})
    assert model(torch.ones(4)).equal(original(torch.ones(4)))
    assert model[0].noise.unique().numel() == 4


def test_what_accelerate_has_offloaded_is_left_alone(saved, tmp_path):
    original, path = saved
    model = dispatched(path, {"0": "cpu", "1": "disk"}, offload_folder=tmp_path / "disk")
    hyperinit.materialize(model, seed=0)
    assert model[1].weight.is_meta
    assert model(torch.ones(4)).equal(original(torch.ones(4)))

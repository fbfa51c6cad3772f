"""Code that names a device in a block must come out as in plain construction."""

import pytest
import torch
from torch import nn

from hyperinit import init_empty_weights, init_on_device, load, materialize


def with_a_table(make):
    def build():
        layer = nn.LayerNorm(4)
        layer.register_buffer("table", make(layer.weight))
        return layer

    return build


def assert_as_plain(build):
    ours = materialize(init_empty_weights()(build)(), seed=0)
    torch.testing.assert_close(ours.state_dict(), build().state_dict(), rtol=0, atol=0)


TABLES = {
    "arange": lambda weight: torch.arange(4, device=weight.device) * torch.ones(4),
    "data": lambda weight: torch.tensor([1.0], device=weight.device) + torch.ones(4),
    "new_zeros": lambda weight: weight.new_zeros(3),
    "new_tensor": lambda weight: weight.new_tensor([1, 2]),
    "large": lambda weight: torch.ones(300, 300, device=weight.device).tril(),
}


@pytest.mark.parametrize("table", TABLES)
def test_a_weights_device_is_the_default_one(default_device, table):
    assert_as_plain(with_a_table(TABLES[table]))


def test_a_move_to_where_a_weight_is_writes_to_that_weight(device):
    def build():
        layer = nn.LayerNorm(4, device=device)
        layer.weight.data.to(device.type).zero_()
        return layer

    assert_as_plain(build)


def test_a_move_in_the_block_is_remembered(device):
    assert_as_plain(lambda: nn.Sequential(nn.BatchNorm1d(4).to(device), nn.BatchNorm1d(4)))
    with init_empty_weights():
        model = nn.BatchNorm1d(4).to(device)
    assert all(each.is_cpu for each in materialize(model, device="cpu").state_dict().values())


def test_a_number_means_the_machines_accelerator(device):
    with init_empty_weights():
        model = nn.Linear(2, 2)
    assert materialize(model, device=0).weight.device == device
    with init_on_device(0):
        assert nn.Linear(2, 2).weight.device == device


def network():
    with init_empty_weights():
        return nn.Sequential(nn.Embedding(600, 512, padding_idx=7), nn.BatchNorm1d(512))


def assert_on(device, model, expected):
    assert {tensor.device for tensor in model.state_dict().values()} == {device}
    ours = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    torch.testing.assert_close(ours, expected.state_dict(), rtol=0, atol=0)


def test_a_fill_and_a_load_give_the_cpus_bits(device, tmp_path):
    expected, loaded = materialize(network(), seed=0, device="cpu"), network()
    assert_on(device, materialize(network(), seed=0, device=device), expected)
    assert_on(device, materialize(network().to_empty(device=device), seed=0), expected)
    torch.save(expected.state_dict(), tmp_path / "model.pt")
    load(loaded, tmp_path / "model.pt", device=device)
    assert_on(device, loaded, expected)


def test_a_recurrent_layer_is_flattened_once_it_is_filled(device, monkeypatch):
    with init_empty_weights():
        model = nn.LSTM(4, 4)
    seen, flatten = [], model.flatten_parameters
    monkeypatch.setattr(
        model, "flatten_parameters", lambda: (seen.append(model.weight_hh_l0.device), flatten())
    )
    materialize(model, seed=0, device=device)
    assert seen == [device]


def test_a_custom_operator_gets_the_devices_memory(device):
    @torch.library.custom_op("hyperinit_tests::double_", mutates_args=["values"])
    def double_(values: torch.Tensor) -> None:
        assert values.device == device
        values.mul_(2)

    def table(weight):
        values = torch.ones(3, device=device)
        double_(values)
        return values

    assert_as_plain(with_a_table(table))

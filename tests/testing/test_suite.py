"""The conformance suite must fail for a backend with a fault, and in the test that is about it."""

import copy
import dataclasses
import functools

import pytest

pytestmark = pytest.mark.backend("torch")


@pytest.fixture
def suite():
    from tests.platforms.torch.test_conformance import TestTorch

    return TestTorch()


@pytest.fixture
def wrap(suite, monkeypatch):
    """Replace a method of the adapter with a function that takes the original first."""

    def wrap(name, fault):
        adapter = suite._adapter
        monkeypatch.setitem(vars(adapter), name, functools.partial(fault, getattr(adapter, name)))

    return wrap


def untie(wrap, monkeypatch):
    def finish(plain, model):
        for module in model.modules():
            module._parameters.update({n: copy.deepcopy(p) for n, p in module._parameters.items()})

    wrap("finish", finish)


def patch_at_each_entry(wrap, monkeypatch):
    from torch import nn

    def init_on_device(plain, *arguments):
        monkeypatch.setattr(nn.Module, "train", functools.partialmethod(nn.Module.train))
        return plain(*arguments)

    wrap("init_on_device", init_on_device)


def patch_once_for_good(wrap, monkeypatch):
    from torch import nn

    from hyperinit.platforms.torch.backend import TorchBackend

    # It changes no behaviour, so only a look at the framework can find it.
    monkeypatch.setattr(nn.Module, "describe", TorchBackend.describe, raising=False)


def changing_draws(change):
    def fault(wrap, monkeypatch):
        from hyperinit.plugins import Draw

        def describe(plain, model):
            for info in plain(model):
                if isinstance(draw := info.recipe, Draw):
                    info.recipe = Draw(draw.shape, draw.dtype, change(draw.distribution))
                yield info

        wrap("describe", describe)

    return fault


def widened(distribution):
    std = getattr(distribution, "std", None)
    return dataclasses.replace(distribution, std=1.15 * std) if std else distribution


def ignore_include_buffers(wrap, monkeypatch):
    wrap("init_on_device", lambda plain, device, include_buffers: plain(device, False))


def use_the_global_generator(wrap, monkeypatch):
    import torch

    wrap("finish", lambda plain, model: torch.rand(1))


def ignore_the_global_generator(wrap, monkeypatch):
    wrap("seed", lambda plain: 0)


def drop_writes_to_deferred_tensors(wrap, monkeypatch):
    import torch

    plain = torch.Tensor.copy_
    monkeypatch.setattr(
        torch.Tensor, "copy_", lambda to, values: to if to.is_meta else plain(to, values)
    )


def drop_writes_to_real_tensors(wrap, monkeypatch):
    wrap("write", lambda plain, tensor, values: None)


def compute_on_zeros(wrap, monkeypatch):
    import torch

    def with_storage(tensor):
        return torch.zeros(tensor.shape) if tensor.is_meta else tensor

    monkeypatch.setattr(torch.Tensor, "__mul__", lambda x, factor: with_storage(x).mul(factor))
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda m, x: x @ with_storage(m.weight).T)


FAULTS = {
    "a lost write": (drop_writes_to_deferred_tensors, "a_write_is_kept_or_refused inside"),
    "a lost later write": (drop_writes_to_deferred_tensors, "a_write_is_kept_or_refused after"),
    "a lost load": (drop_writes_to_real_tensors, "a_real_model_is_written_in_place"),
    "garbage in a block": (compute_on_zeros, "arithmetic_is_right_or_refused inside"),
    "garbage after it": (compute_on_zeros, "arithmetic_is_right_or_refused after"),
    "garbage from a layer": (compute_on_zeros, "a_deferred_layer_gives_no_output"),
    "lost ties": (untie, "ties_survive"),
    "a patch left by each block": (patch_at_each_entry, "no_patch_is_left_installed"),
    "a patch left for good": (patch_once_for_good, "no_patch_is_left_installed"),
    "local fans": (
        changing_draws(lambda distribution: distribution),  # Numbers, not a function of the shape.
        "a_model_built_with_local_shapes_takes_global_fans rows",
    ),
    "too wide": (changing_draws(widened), "values_are_distributed_as_in_plain_construction normal"),
    "other bits": (changing_draws(widened), "golden_bits"),
    "real buffers": (ignore_include_buffers, "included_buffers_get_their_values_back"),
    "a changed generator": (use_the_global_generator, "with_a_seed_no_global_generator_changes"),
    "a fixed seed": (
        ignore_the_global_generator,
        "without_a_seed_the_frameworks_generator_decides",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_suite_catches_a_broken_backend(name, suite, wrap, monkeypatch):
    fault, call = FAULTS[name]
    test, *arguments = call.split()
    check = functools.partial(getattr(suite, f"test_{test}"), *arguments)
    check()
    fault(wrap, monkeypatch)
    with pytest.raises(AssertionError, match=r'promise ".+" is broken: .+\n.+docs/plugins.md#'):
        check()

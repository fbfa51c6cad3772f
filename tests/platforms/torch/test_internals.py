"""What we rely on among PyTorch's private names. A failure means that a release changed one."""

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from hyperinit.platforms.torch import internals


def test_conversions_go_through_one_method_of_the_instance():
    layer, calls = nn.Linear(1, 1), []
    vars(layer)[internals.CONVERTER] = lambda *args, **kwargs: calls.append(args)
    nn.Sequential(layer).half().to("cpu").to_empty(device="cpu")
    assert len(calls) == 3


def test_a_modules_own_dictionaries():
    model = nn.Sequential(nn.BatchNorm1d(1))
    model[0].register_buffer("cache", torch.ones(1), persistent=False)
    assert list(internals.own_children(model)) == ["0"]
    assert list(internals.own_parameters(model[0])) == ["weight", "bias"]
    persistent = [
        n for n in internals.own_buffers(model[0]) if internals.is_persistent(model[0], n)
    ]
    assert persistent == ["running_mean", "running_var", "num_batches_tracked"]


def test_a_tensor_can_take_anothers_memory():
    parameter = nn.Parameter(torch.empty(2, device="meta"))
    parameter.tag, view = "kept", parameter[0]
    internals.become(parameter, torch.ones(3))
    assert (parameter.tolist(), parameter.tag, parameter.requires_grad) == ([1, 1, 1], "kept", True)
    assert view.is_meta


def test_a_storage_keeps_attributes_and_a_version_counts_writes():
    tensor = torch.empty(2, device="meta")
    tensor.untyped_storage().note = "kept"
    tensor[0].zero_()
    assert (tensor[1].untyped_storage().note, internals.version_of(tensor)) == ("kept", 1)


def test_the_device_context_is_found():
    assert internals.device_context() is None
    with torch.device("cpu"), torch.device("meta"):
        assert internals.device_context().device.type == "meta"


def test_the_default_generator_is_recognised():
    assert not internals.is_own_generator(torch.default_generator)
    assert internals.is_own_generator(torch.Generator())


def test_the_names_of_wrapped_children():
    for wrapped in (checkpoint_wrapper(nn.ReLU()), torch.compile(nn.ReLU(), backend="eager")):
        [child] = internals.own_children(wrapped)
        assert child in internals.WRAPPED_CHILDREN

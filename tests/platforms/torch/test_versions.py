"""A PyTorch that cannot be trusted is refused at first use, with the versions that work."""

import pytest
import torch

from hyperinit import HyperinitError
from hyperinit.platforms.torch import hyperinit_backends


def load_adapter():
    return hyperinit_backends()[0].load()


def test_an_old_version_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.5.1+cu121")
    with pytest.raises(HyperinitError, match=r"2\.5\.1\+cu121 is too old.* PyTorch 2\.6 to 2\."):
        load_adapter()


def test_a_newer_version_works_unless_it_lacks_a_private_name(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "3.1.0")
    assert "cpu" in load_adapter().devices()
    monkeypatch.delattr(torch.nn.init, "_no_grad_trunc_normal_")
    with pytest.raises(HyperinitError, match=r"lacks 'torch\.nn\.init\._no_grad_trunc_normal_'"):
        load_adapter()

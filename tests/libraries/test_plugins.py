"""A third party's library, and when plugins are loaded."""

import importlib
import sys

import numpy as np
import pytest

import hyperinit
from hyperinit.plugins import Library, LibraryRegistration
from hyperinit.plugins.late_imports import after_import
from hyperinit.plugins.registry import KnownLibrary, registry

ACME = """
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.both = nn.Linear(2, 6, bias=False)
"""


class Acme(Library):
    """Its files hold gate and up apart, and its models hold them as one weight."""

    def owns(self, layer):
        return isinstance(layer, sys.modules["acme"].Model)

    def to_model(self, model, tensors, wanted):
        result = dict(tensors)
        if {"gate.weight", "up.weight"} <= result.keys():
            halves = [result.pop("gate.weight"), result.pop("up.weight")]
            result["both.weight"] = hyperinit.concat(halves, 0)
        return result


@pytest.fixture
def acme(tmp_path, monkeypatch):
    """Its module can be imported, and its plugin is registered."""
    (tmp_path / "acme.py").write_text(ACME)
    monkeypatch.syspath_prepend(tmp_path)
    registration = LibraryRegistration(name="acme", module="acme", interface=1, load=Acme)
    monkeypatch.setitem(registry().libraries, "acme", KnownLibrary(registration))
    yield registry().libraries["acme"]
    sys.modules.pop("acme", None)


@pytest.mark.backend("torch")
@pytest.mark.parametrize("prefix", ["", "inner.", "module.inner."])
def test_a_librarys_model_inside_another_module(acme, prefix):
    import torch

    assert not acme.imported
    with hyperinit.init_empty_weights(backend="torch"):
        model = torch.nn.ModuleDict({"inner": importlib.import_module("acme").Model()})
    stored = {f"{prefix}gate.weight": np.zeros((3, 2)), f"{prefix}up.weight": np.ones((3, 2))}
    hyperinit.load(model, stored)
    assert model["inner"].both.weight[:, 0].tolist() == [0, 0, 0, 1, 1, 1]


def test_a_broken_plugin_is_an_error_that_names_it(acme, monkeypatch):
    monkeypatch.setitem(vars(acme.registration), "load", lambda: 1 / 0)
    with pytest.raises(hyperinit.HyperinitError, match=r"acme.*ZeroDivisionError"):
        acme.rules()


def test_the_built_in_libraries_use_the_hook():
    assert {"transformers", "peft", "diffusers", "paddlenlp"} <= registry().libraries.keys()


def test_a_late_import_is_noticed_once_it_is_complete_and_leaves_no_trace(tmp_path, monkeypatch):
    (tmp_path / "latecomer.py").write_text("last = 1")
    monkeypatch.syspath_prepend(tmp_path)
    finders, seen = list(sys.meta_path), []
    with after_import("latecomer", lambda: seen.append(sys.modules["latecomer"].last)):
        assert importlib.util.find_spec("latecomer")
        assert not seen
        importlib.import_module("latecomer")
    assert seen == [1]
    assert sys.meta_path == finders
    assert type(sys.modules.pop("latecomer").__loader__).__name__ == "SourceFileLoader"

import sys
import types

import pytest

import hyperinit
from hyperinit import HyperinitError, HyperinitWarning

NAMES = ("one", "two", "three")


@pytest.fixture
def three(site):
    site.add("one")
    site.add("two", devices=("cpu", "gpu:0"))
    site.add("three", devices=("cpu", "npu:0"))
    site.discover()
    return site


def entered(device="meta", **options):
    """The backends that a block is handed to, each with the device's name."""
    with hyperinit.init_on_device(device, **options):
        frameworks = {name: sys.modules.get(f"{name}_framework") for name in NAMES}
        return {
            name: each.entered.pop() for name, each in frameworks.items() if each and each.entered
        }


def test_the_order_in_which_a_backend_is_chosen(three, monkeypatch):
    three.import_framework("one")
    device = three.import_framework("two").Device()
    assert entered() == {"one": "meta", "two": "meta"}
    assert "three_framework" not in sys.modules

    monkeypatch.setenv("HYPERINIT_BACKEND", "three")
    assert entered() == {"three": "meta"}
    assert entered(device) == {"two": "cpu"}
    assert entered(device, backend="one") == {"one": "cpu"}


def test_the_only_installed_framework_is_imported(site):
    site.add("one", framework=None)
    site.add("two")
    site.discover()
    assert entered() == {"two": "meta"}


def test_several_installed_frameworks_are_listed(three):
    with pytest.raises(HyperinitError, match=r"'one', 'three', 'two'.*backend="):
        entered()


def test_no_installed_framework_is_an_error(site):
    site.add("one", framework=None)
    site.discover()
    with pytest.raises(HyperinitError, match=r"No framework is installed.*'one'"):
        entered()


def test_an_unknown_backend_lists_the_choices(three, monkeypatch):
    with pytest.raises(ValueError, match=r"'four'.*'one'"):
        entered(backend="four")
    monkeypatch.setenv("HYPERINIT_BACKEND", "five")
    with pytest.raises(ValueError, match=r"'five'.*'one'"):
        entered()


@pytest.mark.parametrize(
    ("device", "expected"),
    [
        ("cuda:0", {"two": "gpu:0"}),
        ("gpu:0", {"two": "gpu:0"}),
        ("Ascend", {"three": "npu"}),
        ("CPU", dict.fromkeys(NAMES, "cpu")),
    ],
)
def test_a_device_applies_to_the_frameworks_that_have_it(three, device, expected):
    for name in NAMES:
        three.import_framework(name)
    assert entered(device) == expected


def test_an_absent_device_names_those_present(three):
    three.import_framework("two")
    with pytest.raises(HyperinitError, match=r"'gpu:1'.*two has cpu, gpu:0"):
        entered("cuda:1")


def test_a_stand_in_for_a_framework_does_not_count_as_imported(three, monkeypatch):
    stand_in = types.ModuleType("two_framework")
    stand_in.__file__, stand_in.entered = three.import_framework("one").__file__, []
    monkeypatch.setitem(sys.modules, "two_framework", stand_in)
    assert entered() == {"one": "meta"}


def test_an_imported_framework_with_a_broken_adapter_is_not_skipped_silently(site):
    site.add("one", then="load = lambda: 1 / 0")
    site.add("two")
    site.discover()
    site.import_framework("one")
    with pytest.raises(HyperinitError, match=r"'one'.*ZeroDivisionError"):
        entered()
    site.import_framework("two")
    with pytest.warns(HyperinitWarning, match=r"'one'.*ZeroDivisionError"):
        assert entered() == {"two": "meta"}


@pytest.mark.parametrize(("base", "built_on_it"), [("one", "two"), ("two", "one")])
def test_of_two_owners_the_more_specific_wins(site, base, built_on_it):
    site.add(base)
    code = f"from {base}_framework import *\nentered = []\nclass Model(Model): ..."
    site.add(built_on_it, framework=code)
    site.discover()
    lower, upper = map(site.import_framework, (base, built_on_it))
    hyperinit.materialize(upper.Model())
    assert (lower.entered, upper.entered) == ([], ["described"])
    hyperinit.materialize(lower.Model())
    assert lower.entered == ["described"]


def test_a_model_of_no_backend_is_refused(three):
    with pytest.raises(TypeError, match=r"'one'.*not dict"):
        hyperinit.materialize({})

import sys

import pytest

import hyperinit
from hyperinit.plugins import INTERFACE_VERSION
from hyperinit.plugins.registry import Registry, registry

HOOK = "@hookimpl\ndef hyperinit_backends({arguments}):\n    {body}\n"

BROKEN = {
    "fails on import": ({"then": "import absent_module"}, "absent_module"),
    "exits on import": ({"then": "raise SystemExit('wrong driver')"}, "wrong driver"),
    "has a syntax error": ({"then": "def"}, "SyntaxError"),
    "raises in its hook": ({"then": HOOK.format(arguments="", body="1 / 0")}, "ZeroDivisionError"),
    "returns something else": (
        {"then": HOOK.format(arguments="", body="return ['name']")},
        "BackendRegistration",
    ),
    "has a hook with other arguments": ({"then": HOOK.format(arguments="x", body="pass")}, "'x'"),
    "wants a newer interface": ({"interface": INTERFACE_VERSION + 1}, "Upgrade hyperinit"),
    "lacks its framework": ({"framework": None}, "bad_framework is not installed"),
    "has a broken framework": ({"framework": "raise OSError('no libfoo')"}, "no libfoo"),
    "loads no backend": ({"then": "load = object"}, "instead of a Backend"),
}


def statuses():
    return {status.name: status for status in hyperinit.backends()}


def test_the_built_in_backends_arrive_through_entry_points():
    assert {"torch", "paddle", "mindspore"} <= set(Registry().backends)


def test_a_checkout_that_was_never_installed_says_so(monkeypatch):
    monkeypatch.setattr("importlib.metadata.entry_points", lambda group: [])
    with pytest.raises(hyperinit.HyperinitError, match="hyperinit is not installed for"):
        Registry()


def test_a_plugin_is_found_without_importing_its_framework(site):
    site.add("good")
    site.discover()
    assert list(registry().backends) == ["good"]
    assert "good_framework" not in sys.modules
    status = statuses()["good"]
    assert (status.usable, status.version, status.reason) == (True, "1.2", None)


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_plugin_is_reported_and_harms_nothing_else(site, fault):
    options, reason = BROKEN[fault]
    site.add("before")
    site.add("bad", **options)
    site.add("aa")
    site.discover()
    others = [site.import_framework(name) for name in ("aa", "before")]
    with hyperinit.init_empty_weights():
        assert [framework.entered for framework in others] == [["meta"], ["meta"]]

    found = statuses()
    assert {name: status.usable for name, status in found.items()} == {
        "aa": True,
        "bad": False,
        "before": True,
    }
    assert reason in found["bad"].reason
    block = hyperinit.init_empty_weights(backend="bad")
    with pytest.raises(hyperinit.HyperinitError, match=reason), block:
        pass


def test_a_backend_without_types_does_not_hide_another_backends_models(site):
    site.add("bad", then="adapter = load()\ndel type(adapter).types\nload = lambda: adapter")
    site.add("good")
    site.discover()
    framework = site.import_framework("good")
    hyperinit.materialize(framework.Model())
    assert framework.entered == ["described"]
    assert "types" in statuses()["bad"].reason


def test_a_plugin_cannot_take_over_a_built_in_name(site):
    site.add("aa", backend="torch")
    site.add_entry_point("torch", "hyperinit.platforms.torch")
    site.discover()
    assert list(registry().backends["torch"].registration.modules) == ["torch"]
    assert "taken" in registry().failures["aa"]

import shutil
from pathlib import Path

import numpy as np
import pytest

import hyperinit
from hyperinit.plugins.registry import registry

TOY = Path(__file__).parents[2] / "examples" / "hyperinit-toy"


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_plugins_format_is_read_though_another_plugin_fails(site, tmp_path, order):
    site.add("bad", then="@hookimpl\ndef hyperinit_checkpoint_formats(): 1 / 0")
    shutil.copy(TOY / "toy_format.py", site.folder)
    site.add_entry_point("npy", "toy_format")
    site.discover()
    values = np.arange(12, dtype=np.float32).reshape(3, 4).copy(order)
    np.save(tmp_path / "weight.npy", values)
    stored = hyperinit.open_checkpoint(tmp_path / "weight.npy")["weight"]
    np.testing.assert_array_equal(np.asarray(stored[1:, 2:]), values[1:, 2:])
    assert "ZeroDivisionError" in registry().failures["bad"]

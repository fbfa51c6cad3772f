import io

import numpy as np
import pytest

import hyperinit
from hyperinit.plugins import CheckpointFormat, hookimpl, stored_at
from hyperinit.plugins.registry import registry


class Npy(CheckpointFormat):
    name = "npy"

    def recognizes(self, path):
        return path.head.startswith(b"\x93NUMPY\x01\x00")

    def read(self, path):
        header = io.BytesIO(path.head[8:])
        shape, by_columns, dtype = np.lib.format.read_array_header_1_0(header)
        stored = stored_at(path, 8 + header.tell(), shape[::-1] if by_columns else shape, dtype)
        return {path.name.removesuffix(".npy"): stored.T if by_columns else stored}


@hookimpl
def hyperinit_checkpoint_formats():
    return [Npy()]


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_plugins_format_is_read_though_another_plugin_fails(site, tmp_path, order):
    site.add("bad", then="@hookimpl\ndef hyperinit_checkpoint_formats(): 1 / 0")
    site.add_entry_point("npy", __name__)
    site.discover()
    values = np.arange(12, dtype=np.float32).reshape(3, 4).copy(order)
    np.save(tmp_path / "weight.npy", values)
    stored = hyperinit.open_checkpoint(tmp_path / "weight.npy")["weight"]
    np.testing.assert_array_equal(np.asarray(stored[1:, 2:]), values[1:, 2:])
    assert "ZeroDivisionError" in registry().failures["bad"]

"""The pickle reader, and small pickles that ask for a lot."""

import collections
import io
import os
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyperinit import open_checkpoint
from hyperinit.checkpoint.formats.pickles import PickleReader
from hyperinit.checkpoint.io.paths import LocalPath
from hyperinit.checkpoint.stored.contents import weights_of
from hyperinit.checkpoint.stored.tensors import saver_of
from tests.checkpoint.checks import assert_holds, assert_refused
from tests.checkpoint.fuzzing import fuzz

ONE = np.ones(1, np.float32)
leaves = st.none() | st.booleans() | st.integers(-(2**62), 2**62) | st.floats(0, 9) | st.text()
values = st.recursive(
    leaves,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(leaves, inner),
    max_leaves=12,
)


def plain(value):
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return [plain(each) for each in value] if isinstance(value, list | tuple) else value


@given(values, st.integers(1, 5))
def test_data_reads_as_python_reads_it(value, protocol):
    data = pickle.dumps([value, collections.OrderedDict(again=value)], protocol)
    read = PickleReader(LocalPath(__file__), io.BytesIO(data)).read()
    assert plain(read) == plain(pickle.loads(data))


@pytest.fixture
def saved(tmp_path):
    def saved(value, protocol=4):
        data = value if isinstance(value, bytes) else pickle.dumps(value, protocol)
        (tmp_path / "file").write_bytes(data)
        return tmp_path / "file"

    return saved


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_that_anyone_pickled_have_no_framework(saved, protocol):
    matrix = np.random.default_rng(0).random((40, 30))
    arrays = {"c": matrix, "fortran": matrix.T, "scalar": np.array(True), "empty": matrix[:0]}
    inert = {"text": np.array(["a"]), "objects": np.array([None]), "number": np.float32(1)}
    checkpoint = open_checkpoint(saved({**arrays, **inert}, protocol))
    assert_holds(checkpoint, arrays)
    assert saver_of(checkpoint["c"]) is None


def test_ordered_dicts_of_python_2(saved):
    class Old:
        def __reduce__(self):
            return collections.OrderedDict, ([["weight", ONE]],)

    assert_holds(open_checkpoint(saved(Old(), 2)), {"weight": ONE})


def test_no_code_runs(saved, tmp_path):
    class Trap:
        def __init__(self, *call):
            self.call = call

        def __reduce__(self):
            return self.call

    sprung = str(tmp_path / "sprung")
    traps = [Trap(os.mkdir, (sprung,)), Trap(eval, (f"open({sprung!r}, 'w')", {"data": 1}))]
    assert list(open_checkpoint(saved({"weight": ONE, "traps": traps}))) == ["weight"]
    assert not os.path.exists(sprung)


def doubled(value, times):
    for _ in range(times):
        value = (value, value)
    return value


def test_shared_and_cyclic_containers(saved):
    weights = {"weight": ONE}
    state = {"model": weights, "ema": weights, "junk": doubled(1, 30)}
    state["itself"] = state
    assert list(open_checkpoint(saved(state))) == ["model.weight", "ema.weight"]
    assert_refused(saved(doubled(ONE, 30)), "repeat each other")
    assert_refused(saved(doubled(ONE, 40)), "32 levels")
    assert_refused(saved({"x" * 2000: ONE}), "1024 characters")
    assert_refused(saved({"a.b": ONE, "a": {"b": ONE}}), "both named 'a.b'")


@pytest.mark.parametrize(
    "body",
    [
        b"}r\xff\xff\xff\x7f",  # a memo slot that makes Python's unpickler allocate gigabytes
        b"}N" + b"2\x86" * 60 + b"Ns",  # a key with 2**60 leaves to hash
        b"}N" + b"\x85" * 30_000 + b"Ns",  # a key too deep for the C stack
    ],
    ids=["memo", "wide", "deep"],
)
def test_costs_follow_the_size(saved, body):
    file = saved(b"\x80\x04" + body + b".")
    open_checkpoint(file)
    tracemalloc.start()
    try:
        assert not open_checkpoint(file)
        assert tracemalloc.get_traced_memory()[1] < 200 * len(body) + (1 << 20)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("opcode", [pickle.BINBYTES8, pickle.BINUNICODE8, pickle.LONG4])
def test_lengths_beyond_the_file(saved, opcode):
    assert_refused(saved(b"\x80\x04" + opcode + b"\x7f" * 8 + b"."), "cut off")


@pytest.mark.parametrize(
    ("state", "names"),
    [
        ({"model": {"a.b": ONE}, "optimizer": {"m": [ONE]}}, ["a.b"]),
        ({"state_dict": {"model.a": ONE}, "step": ONE}, ["model.a"]),
        ({"app": {"model": {"a": ONE}, "optim": {"m": ONE}}}, ["a"]),
        ({"model.a": ONE, "head": ONE}, ["model.a", "head"]),
        ({"model": "resnet", "encoder": {"a": ONE}}, ["encoder.a"]),
        ({"model": ONE, "b": ONE}, ["model", "b"]),
    ],
)
def test_only_nesting_sets_the_weights_apart(saved, state, names):
    assert list(weights_of(open_checkpoint(saved(state)))) == names
    assert list(weights_of(state)) == names


def test_fuzz(saved):
    fuzz(saved({"a": np.eye(2), "b": [np.eye(2).T[:1], {1, 2.0}], "c": (ONE, ONE)}, 5))

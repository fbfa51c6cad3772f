"""These fail first, and say what changed, when a release of MindSpore moves a private name."""

import inspect
import re
import subprocess
import sys

import mindspore
import pytest
from mindspore import Tensor, nn, ops
from mindspore.common.initializer import initializer

import hyperinit
from hyperinit.platforms.mindspore import init_parameters, internals
from tests.platforms.mindspore.models import deferring


@pytest.mark.parametrize(
    ("owner", "name", "arguments"),
    [
        (*internals.PARAMETER_ARGUMENTS, "data rc init_param"),
        (*internals.RUN_OPERATOR, "obj op_name args"),
        (
            nn.Embedding,
            "__init__",
            "self vocab_size embedding_size use_one_hot embedding_table dtype padding_idx",
        ),
    ],
)
def test_what_a_block_replaces_has_the_arguments_that_it_expects(owner, name, arguments):
    assert list(inspect.signature(getattr(owner, name)).parameters) == arguments.split()


def test_the_recurrent_layers_draw_from_numpy_in_two_ways_only():
    sources = "".join(map(inspect.getsource, internals.RECURRENT_MODULES))
    assert set(re.findall(r"np\.random\.(\w+)", sources)) == {"uniform", "randn"}


def test_a_missing_private_name_gives_an_error_that_names_the_versions(monkeypatch):
    monkeypatch.delattr(*internals.RUN_OPERATOR)
    with pytest.raises(hyperinit.HyperinitError, match=r"_run_op.*works with MindSpore 2\.\d+ to"):
        init_parameters(nn.Cell())


def test_an_old_version_gives_that_error_too(monkeypatch):
    monkeypatch.setattr(mindspore, "__version__", "2.8.0")
    with pytest.raises(hyperinit.HyperinitError, match=r"2\.8\.0 is too old.*works with"):
        init_parameters(nn.Cell())


def test_a_hook_that_is_not_called_gives_that_error_too(monkeypatch):
    monkeypatch.delattr(internals.TensorHooks, "__fallback__")
    monkeypatch.setattr(
        internals, "operators_call_the_hook", internals.operators_call_the_hook.__wrapped__
    )
    with pytest.raises(hyperinit.HyperinitError, match=r"__fallback__.*works with"), deferring():
        pass


def test_operators_call_a_tensors_fallback():
    class Spy(internals.TensorHooks, Tensor):
        def _hyperinit_operate(self, name, function, args, kwargs):
            names.append(name)
            return self

    names, tensor = [], initializer("ones", (2, 2))
    tensor.__class__ = Spy
    tensor * 2, ops.cast(tensor, mindspore.float16), ops.assign(tensor, tensor)
    assert names == ["Muls", "Cast", "Assign"]


def test_a_cell_keeps_its_members_where_they_are_looked_for():
    cell = nn.Cell()
    cell.first = cell.second = nn.Dense(2, 2)
    cell.register_buffer("table", Tensor(1.0), persistent=False)
    assert list(internals.children(cell)) == ["first", "second"]
    assert list(internals.parameters(cell.first)) == ["weight", "bias"]
    assert list(internals.buffers(cell)) == ["table"]
    assert not internals.is_persistent(cell, "table")
    assert internals.is_wrapped(nn.WithLossCell(cell, nn.MSELoss()), "_backbone")


def test_the_first_operator_of_a_process_is_recorded():
    code = """
import hyperinit, mindspore
with hyperinit.init_empty_weights():
    weight = mindspore.nn.Dense(4, 6).weight
    assert weight.reshape(3, 8).has_init and mindspore.ops.mul(weight, 2).has_init
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.backend("mindspore", "paddle")
def test_the_wrong_import_order_is_explained():
    code = "import paddle, hyperinit\nwith hyperinit.init_empty_weights(backend='mindspore'): pass"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "BackendError" in result.stderr
    assert "import mindspore before paddle" in result.stderr

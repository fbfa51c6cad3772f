"""Random programs against their oracles. For a long run: pytest tests/programs --programs 0:2000"""

import re

import pytest

from tests.programs import checks, views, wider
from tests.programs.dialects import DIALECTS, dialect
from tests.programs.shrinking import shrunk

SHARED_AFTER_THE_BLOCK = re.compile(r"^m[.abc]+ = ", re.MULTILINE)

on_every_backend = pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=pytest.mark.backend(name)) for name in DIALECTS]
)


def holds(check, program, backend):
    def failure(program):
        try:
            check(program, backend)
        except Exception as error:
            return error
        return None

    error = failure(program)
    if backend == "mindspore" and "fixed now" in str(error):
        pytest.skip("A draw into a real tensor escapes the seed, and a warning says so.")
    if "shared or copied outside a block" in str(error) and SHARED_AFTER_THE_BLOCK.search(program):
        pytest.skip("A layer has lost its first holder, and a warning says so.")
    if error is not None:
        program = shrunk(program, lambda shorter: type(failure(shorter)) is type(error))
        pytest.fail(f"{program}\n\n{type(error).__name__}: {failure(program)}", pytrace=False)


@on_every_backend
def test_a_model_equals_plain_construction(backend, fresh_seed):
    holds(checks.equals_plain_construction, wider.program(fresh_seed), backend)


@on_every_backend
def test_a_stage_has_the_weights_of_the_whole_model(backend, fresh_seed):
    holds(checks.stage_equals_whole, wider.program(fresh_seed), backend)


@on_every_backend
def test_a_shard_is_a_slice_of_the_whole_weight(backend, fresh_seed):
    family = (wider, views)[fresh_seed % 2]
    holds(checks.shard_equals_slice, family.program(fresh_seed), backend)


@on_every_backend
def test_views_read_and_write_as_in_numpy(backend, fresh_seed):
    holds(checks.equals_numpy, views.program(fresh_seed), backend)


@pytest.mark.backend("torch")
def test_a_lost_write_is_found_and_its_program_cut_down(monkeypatch):
    monkeypatch.setitem(dialect("torch"), "scale_", lambda tensor, number: None)
    needed = ["m = Layer()", "m.weight = parameter(randn((4,)))", "scale_(data(m.weight)[1:], 3)"]
    lines = ["with block():", *needed[:2], "m.a = linear(4)", needed[2], "m.b = deepcopy(m.a)"]
    with pytest.raises(pytest.fail.Exception) as failure:
        holds(checks.equals_numpy, "\n    ".join(lines) + "\nfill(m, seed=0)", "torch")
    shown = [line.strip() for line in str(failure.value).splitlines()]
    assert shown[:5] == ["with block():", *needed, "fill(m, seed=0)"]

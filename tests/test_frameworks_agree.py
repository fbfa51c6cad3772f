"""Equal name, shape, recipe and seed give equal bits in every framework."""

import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "any_framework.py"))

pytestmark = pytest.mark.backend("mindspore", "paddle", "torch")


def test_one_function_gives_the_same_rows_in_every_framework():
    first, *others = (
        EXAMPLE["initialize_and_run"](*define()) for define in EXAMPLE["FRAMEWORKS"].values()
    )
    assert others == [first, first]
    assert np.shape(first) == (3, 16)
    assert 0.01 < np.std(first) < 0.03


def test_the_example_prints_one_digest(capsys):
    EXAMPLE["main"]([])
    names, digests = zip(
        *(line.split()[:2] for line in capsys.readouterr().out.splitlines()), strict=True
    )
    assert names == ("mindspore", "paddle", "torch")
    assert len(set(digests)) == 1

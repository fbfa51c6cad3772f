"""The weights that release 0.1.0 gave for 300 programs. Never change a digest to make this pass.

A cell of digests.csv is empty where the release warned, failed, or had no portable recipe.
"""

import csv
from pathlib import Path

import pytest

from tests.programs.dialects import DIALECTS, dialect
from tests.programs.generator import program
from tests.programs.running import digest, weights_digest

ROWS = list(csv.DictReader(Path(__file__).with_name("digests.csv").read_text().splitlines()))


def test_the_generator_writes_the_pinned_programs():
    written = [digest(program(int(row["seed"])).encode()) for row in ROWS]
    assert len(set(written)) == 300
    assert written == [row["program"] for row in ROWS]


@pytest.mark.parametrize(
    ("backend", "seed", "stored"),
    [
        pytest.param(
            name, int(seed), row[name], marks=pytest.mark.backend(name), id=f"{name}-{seed}"
        )
        for name in DIALECTS
        for row in ROWS
        for seed in [row["seed"]]
        if row[name]
    ],
)
def test_a_program_keeps_its_weights(backend, seed, stored):
    source = program(seed)
    print(source)
    assert weights_digest(source, dialect(backend)) == stored

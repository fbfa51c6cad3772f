from fnmatch import fnmatchcase

import pytest

from zoo.compare import MATCH, compare
from zoo.mindspore_models import FRAMEWORK

SAMPLE = ("Dense", "Conv1d*", "BatchNorm2d*", "Embedding-*", "LSTM", "GRUCell", "*EncoderLayer")
CASES = [
    pytest.param(case, id=f"{family}.{case.name}")
    for family, list_cases in FRAMEWORK.families.items()
    for case in list_cases()
    if any(fnmatchcase(case.name, pattern) for pattern in SAMPLE)
]


@pytest.mark.parametrize("case", CASES)
def test_a_layer_matches_plain_construction(case):
    result = compare(FRAMEWORK, case)
    assert result.verdict == MATCH, result.details

"""Two and four real processes over gloo. The checks are in rank_script.py."""

import pytest

from tests.platforms.paddle import rank_script
from tests.platforms.paddle.launch import run_paddle_ranks
from tests.ranks import results


@pytest.fixture(scope="module", params=[2, 4], ids="{} ranks".format)
def outputs(request):
    return run_paddle_ranks(rank_script.__file__, request.param)


@pytest.mark.parametrize("name", rank_script.CHECKS)
def test_on_every_rank(outputs, name):
    assert results(outputs, name) == [None] * len(outputs)

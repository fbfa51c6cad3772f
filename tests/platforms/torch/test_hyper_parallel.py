import importlib.util

import pytest

from tests.platforms.torch import hyper_parallel_ranks
from tests.ranks import run_ranks


@pytest.mark.skipif(not importlib.util.find_spec("hyper_parallel"), reason="It is not installed.")
def test_each_way_to_shard_gets_the_engines_own_split():
    run_ranks(hyper_parallel_ranks.__file__, 4)

import os
import subprocess
import sys

import numpy as np
import paddle
import pytest

import hyperinit
from tests.platforms.paddle.models import deferred, holding

PROGRAM = """
import os
from hyperinit.platforms.paddle.backend import PaddleBackend

os.sched_getaffinity = lambda pid: range(6)
print(PaddleBackend()._threads())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize(("asked", "threads"), [({}, 6), ({"OMP_NUM_THREADS": "1"}, 1)])
def test_only_the_users_thread_limit_counts(asked, threads):
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment | asked)
    assert int(printed.split()[-1]) == threads


def test_a_replayed_random_product_has_the_same_bits_on_any_number_of_threads():
    def product(threads):
        model = deferred(lambda: holding(w=paddle.randn([700, 3000]) @ paddle.randn([3000, 700])))
        paddle.base.core.set_num_threads(threads)
        return hyperinit.materialize(model, seed=0).w.numpy()

    np.testing.assert_array_equal(product(2), product(1))

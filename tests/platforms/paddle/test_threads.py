import os
import subprocess
import sys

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


def test_a_random_product_is_replayed_on_one_thread(monkeypatch):
    """Whether its bits would differ on two depends on the processor."""
    model = deferred(lambda: holding(w=paddle.randn([7, 30]) @ paddle.randn([30, 7])))
    asked = []
    monkeypatch.setattr(paddle.base.core, "set_num_threads", asked.append)
    monkeypatch.setenv("MKL_NUM_THREADS", "2")
    hyperinit.materialize(model, seed=0)
    assert asked == [1, 2]

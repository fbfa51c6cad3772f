import os
import subprocess
import sys

import pytest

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

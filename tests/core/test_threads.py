"""The number of threads, on made-up machines and under torchrun."""

import os
import subprocess
import sys

import pytest

from hyperinit import HyperinitError
from hyperinit.core.filling import threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")

VARIABLES = {"OMP_NUM_THREADS", "HYPERINIT_THREADS", "HYPERINIT_READS"}
VARIABLES |= {*threads._LOCAL_RANKS, *threads._LIMITING_LAUNCHERS}
RANK, SHELL, LAUNCHER = os.getpid(), 1 << 23, 1 << 24


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """96 cores, on which a launcher has started this process through a shell script."""

    def write(path, text):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)

    def count(user={}, launcher={}, *, bound=96, allowed=96, files={}):  # noqa: B006
        ours = user | launcher
        for process, parent, variables in [
            (RANK, SHELL, ours),
            (SHELL, LAUNCHER, ours),
            (LAUNCHER, 1, user),
        ]:
            write(f"{process}/stat", f"{process} (a) b) S {parent} 0")
            write(f"{process}/environ", "".join(f"{k}={v}\0" for k, v in variables.items()))
        for path, text in files.items():
            write(path, text)
        for name, value in ours.items():
            monkeypatch.setenv(name, value)
        cores = {RANK: min(bound, allowed), LAUNCHER: allowed}
        monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(cores[process]))
        return threads.thread_count()

    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.delitem(sys.modules, "paddle", raising=False)
    monkeypatch.setattr(threads, "_PROC", tmp_path)
    monkeypatch.setattr(threads, "_CGROUPS", tmp_path)
    monkeypatch.setattr(threads, "_quota", threads._quota.__wrapped__)
    return count


TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "LOCAL_WORLD_SIZE": "8"}
ONE = {"OMP_NUM_THREADS": "1"}


@pytest.mark.parametrize(
    ("user", "launcher", "expected"),
    [
        ({}, {}, 96),
        (ONE, {}, 1),
        ({}, TORCHRUN | ONE, 12),
        (ONE, TORCHRUN, 1),
        ({"OMP_NUM_THREADS": "4,2"}, TORCHRUN, 4),
        ({"OMP_NUM_THREADS": "64"}, TORCHRUN, 12),
        (ONE | {"HYPERINIT_THREADS": "20"}, TORCHRUN, 20),
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x4)"}, TORCHRUN | ONE, 12),
        ({}, {"SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}, 24),
        ({}, {"PADDLE_LOCAL_SIZE": "4"} | ONE, 24),
        ({}, {"MS_WORKER_NUM": "2"}, 48),
        ({}, {"MS_WORKER_NUM": "1024"}, 12),
        ({}, {"OMPI_COMM_WORLD_LOCAL_SIZE": "200"}, 1),
    ],
)
def test_a_rank_takes_its_share_within_the_users_limit(machine, user, launcher, expected):
    assert machine(user, launcher) == expected


@pytest.mark.parametrize(("bound", "allowed", "expected"), [(12, 96, 12), (4, 96, 4), (96, 16, 2)])
def test_only_cores_that_ranks_have_in_common_are_divided(machine, bound, allowed, expected):
    assert machine({}, TORCHRUN, bound=bound, allowed=allowed) == expected


@pytest.mark.parametrize(
    "files",
    [
        {"self/cgroup": "0::/\n", "cpu.max": "2350000 100000\n"},
        {"self/cgroup": "0::/a/b\n", "a/b/cpu.max": "max 100000\n", "a/cpu.max": "24000 1000\n"},
        {
            "self/cgroup": "3:cpuset:/\n2:cpu,cpuacct:/docker/unseen\n0::/\n",
            "cpu/cpu.cfs_quota_us": "2400000\n",
            "cpu/cpu.cfs_period_us": "100000\n",
        },
    ],
)
def test_a_containers_quota_counts(machine, files):
    assert machine(files=files) == 24
    assert machine({}, TORCHRUN) == 3


@pytest.mark.parametrize("value", ["0", "-1", "many", "2.5"])
def test_a_bad_setting_is_named(monkeypatch, value):
    monkeypatch.setenv("HYPERINIT_THREADS", value)
    with pytest.raises(HyperinitError, match=f"HYPERINIT_THREADS is '{value}'"):
        threads.thread_count()


PROGRAM = """
import os, sys
from hyperinit.core.filling import threads

os.sched_getaffinity, threads._quota = lambda process: range(12), lambda: 12
os.write(1, f"{os.environ['OMP_NUM_THREADS']}:{threads.thread_count()} ".encode())
"""

# torchrun's own code up to where it would listen on every interface, and then its workers.
TORCHRUN_ITSELF = """
import os, subprocess, sys
from torch.distributed import run

parsed = run.parse_args(["--nproc-per-node=2", sys.argv[1]])
config, python, arguments = run.config_from_args(parsed)
ours = {"TORCHELASTIC_RUN_ID": config.run_id, "LOCAL_WORLD_SIZE": str(config.nproc_per_node)}
subprocess.run([python, *arguments], env=os.environ | ours, check=True)
"""


@pytest.mark.backend("torch")
def test_torchruns_own_limit_does_not_count(tmp_path):
    (script := tmp_path / "rank.py").write_text(PROGRAM)
    environment = {name: value for name, value in os.environ.items() if name not in VARIABLES}
    command = [sys.executable, "-c", TORCHRUN_ITSELF, script]
    assert subprocess.check_output(command, env=environment).split() == [b"1:6"]

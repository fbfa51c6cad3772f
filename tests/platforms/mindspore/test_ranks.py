"""Two real processes under MindSpore's launcher, on the loopback interface."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import hyperinit
from tests.platforms.mindspore import msrun_worker
from tests.platforms.mindspore.models import assert_same, deferred, materialized, weights
from tests.ranks import ROOT, free_ports

SPLITS = {"up.weight": 0, "up.bias": 0, "down.weight": 1, "table.embedding_table": 0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, scripts = tmp_path_factory.mktemp("msrun"), Path(sys.executable).parent
    command = [scripts / "msrun", "--worker_num=2", "--local_worker_num=2", "--join=True"]
    command += ["--master_addr=127.0.0.1", f"--master_port={free_ports(1)[0]}"]
    environment = {
        **os.environ,
        "PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}",  # msrun starts "python".
        "PYTHONPATH": str(ROOT),
        "MS_WORKER_IP": "127.0.0.1",
    }
    with (folder / "msrun.log").open("w") as log:
        launcher = subprocess.Popen(
            [*command, msrun_worker.__file__, folder],
            env=environment,
            cwd=folder,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            launcher.wait(300)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGKILL)
    logs = "\n".join(path.read_text()[-3000:] for path in folder.glob("*.log"))
    assert launcher.returncode == 0, logs
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [dict(np.load(folder / f"rank{rank}.npz")) for rank in range(2)]


def joined(ranks, label, name):
    return np.concatenate([rank[f"{label} {name}"] for rank in ranks], SPLITS[name])


@pytest.mark.parametrize(
    ("label", "names"),
    [("start", SPLITS), ("planned", ["up.weight"]), ("sharded", ["up.weight", "down.weight"])],
    ids=["layout", "plan", "Cell.shard"],
)
def test_the_shards_join_into_the_weights_of_one_process(ranks, label, names):
    whole = materialized(deferred(msrun_worker.Network), seed=3)
    for name in names:
        assert_same(joined(ranks, label, name), whole[name])


def test_a_training_step_is_that_of_one_process(ranks):
    model = hyperinit.materialize(deferred(msrun_worker.Network), seed=3)
    msrun_worker.train(model)
    for name in ("up.weight", "up.bias", "down.weight"):
        assert (joined(ranks, "trained", name) != joined(ranks, "start", name)).all()
        np.testing.assert_allclose(joined(ranks, "trained", name), weights(model)[name], atol=1e-6)


def test_messages_of_any_length_reach_every_rank(ranks):
    for rank in ranks:
        assert list(map(bytes.fromhex, rank["gathered"])) == [b"", bytes(range(256))]


def test_every_process_listens_on_loopback_only(ranks):
    for rank in ranks:
        assert set(rank["own addresses"]) == set(rank["scheduler's addresses"]) == {"0100007F"}

"""Starts real ranks as ``msrun`` does, on the loopback interface."""

import os
import subprocess
import sys

from tests.ranks import ROOT, free_ports, run_ranks


def run_cluster(script, workers, *args):
    """One more process runs the script as the scheduler, and never returns from ``init``."""
    shared = {
        "MS_WORKER_NUM": str(workers),
        "MS_SCHED_HOST": "127.0.0.1",
        "MS_SCHED_PORT": str(free_ports(1)[0]),
        "MS_WORKER_IP": "127.0.0.1",
        "MS_NODE_TIMEOUT": "600",  # A busy machine misses the default of 30 seconds.
    }
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, **shared, "MS_ROLE": "MS_SCHED", "PYTHONPATH": path}

    def of_worker(rank):
        return shared | {"MS_ROLE": "MS_WORKER", "MS_NODE_ID": str(rank)}

    with subprocess.Popen([sys.executable, script, *map(str, args)], env=environment) as scheduler:
        try:
            return run_ranks(script, workers, *args, env_of=of_worker)
        finally:
            scheduler.kill()  # It would wait for workers that exit without taking leave.

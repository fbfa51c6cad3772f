"""Starts real ranks as ``msrun`` does, on the loopback interface."""

from tests.ranks import free_ports, run_ranks


def run_cluster(script, workers, *args):
    """One more process runs the script as the scheduler, and never returns from ``init``."""
    shared = {
        "MS_WORKER_NUM": str(workers),
        "MS_SCHED_HOST": "127.0.0.1",
        "MS_SCHED_PORT": str(free_ports(1)[0]),
        "MS_WORKER_IP": "127.0.0.1",
        "MS_NODE_TIMEOUT": "600",  # A busy machine misses the default of 30 seconds.
    }

    def environment(rank):
        role = {"MS_ROLE": "MS_WORKER", "MS_NODE_ID": str(rank)}
        return shared | (role if rank < workers else {"MS_ROLE": "MS_SCHED"})

    return run_ranks(script, workers + 1, *args, env_of=environment)[:workers]

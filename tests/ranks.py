"""Runs a script as several real ranks on the loopback interface."""

import atexit
import json
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import ExitStack
from pathlib import Path

ROOT = Path(__file__).parent.parent


def free_ports(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


def run_ranks(script, world_size, *args, env_of=lambda rank: {}, timeout=600):
    """Return each rank's output. If one fails, stop the others and show what it printed."""
    shared = {
        **os.environ,
        "WORLD_SIZE": str(world_size),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
    }
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        # For torch.distributed: a file store, because its TCP store listens on every interface.
        shared["INIT_METHOD"] = Path(folder, "store").as_uri()
        logs = [Path(folder, f"rank{rank}.log") for rank in range(world_size)]
        processes = []
        for rank, log in enumerate(logs):
            process = subprocess.Popen(
                [sys.executable, __file__, str(script), *map(str, args)],
                env={**shared, "RANK": str(rank), **env_of(rank)},
                cwd=folder,
                stdout=stack.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            processes.append(process)
        deadline = time.monotonic() + timeout
        while (codes := [process.poll() for process in processes]) != [0] * world_size:
            for rank, code in enumerate(codes):
                assert not code, f"rank {rank} ended with {code}:\n{logs[rank].read_text()}"
            assert time.monotonic() < deadline, f"ranks timed out:\n{logs[0].read_text()}"
            time.sleep(0.05)
        return [log.read_text() for log in logs]


def report(checks):
    """In a rank: run functions by name, and print what each returns or raises, for `results`."""
    for name, check in checks.items():
        try:
            outcome = {"result": check()}
        except KeyboardInterrupt:
            raise
        except BaseException:  # pytest's failures are no Exceptions.
            outcome = {"error": traceback.format_exc()}
        print(f"\nOUTCOME {name}: {json.dumps(outcome)}", flush=True)


def results(outputs, name):
    """What one check returned on each rank. If it failed on any, so does the test."""
    found = []
    for rank, output in enumerate(outputs):
        _, marker, rest = output.partition(f"\nOUTCOME {name}: ")
        assert marker, f"rank {rank} did not run {name}:\n{output}"
        outcome = json.loads(rest.partition("\n")[0])
        assert "error" not in outcome, f"rank {rank}:\n{outcome['error']}"
        found.append(outcome["result"])
    return found


def _be_a_rank(script):
    """A rank of PyTorch that has succeeded ends without finalising the interpreter.

    gloo's threads outlive `destroy_process_group` while a mesh refers to the group. If one gets to
    free its last collective's tensors only during finalisation, the process aborts.
    """
    succeeded = False

    @atexit.register  # The first to be registered runs last.
    def leave():
        if succeeded and "torch" in sys.modules:
            sys.stdout.flush()
            os._exit(0)

    sys.path[0] = str(Path(script).parent)
    runpy.run_path(script, run_name="__main__")
    succeeded = True


if __name__ == "__main__":
    del sys.argv[0]
    _be_a_rank(sys.argv[0])

"""Starts real Paddle ranks that listen on loopback only.

Paddle's store listens on every interface, whatever address it is given, and has no setting for
that. So the ranks preload a `bind` that turns the wildcard address into 127.0.0.1.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.ranks import free_ports, run_ranks

LOOPBACK_BIND = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <netinet/in.h>

int bind(int socket, __CONST_SOCKADDR_ARG address, socklen_t length) {
    int (*real)(int, const void *, socklen_t) = dlsym(RTLD_NEXT, "bind");
    if (address.__sockaddr__->sa_family != AF_INET)
        return real(socket, address.__sockaddr__, length);
    struct sockaddr_in local = *address.__sockaddr_in__;
    if (local.sin_addr.s_addr == INADDR_ANY) local.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    return real(socket, &local, length);
}
"""


def run_paddle_ranks(script, world_size, *args):
    if sys.platform != "linux":
        pytest.skip("Paddle's store can be kept on loopback only on Linux.")
    endpoints = [f"127.0.0.1:{port}" for port in free_ports(world_size)]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "loopback.so")
        command = [
            os.environ.get("CC", "cc"),
            "-shared",
            "-fPIC",
            "-o",
            library,
            "-xc",
            "-",
            "-ldl",
        ]
        subprocess.run(command, input=LOOPBACK_BIND, text=True, check=True)

        def env_of(rank):
            return {
                "LD_PRELOAD": str(library),
                "PADDLE_DISTRI_BACKEND": "gloo",
                "PADDLE_MASTER": endpoints[0],
                "PADDLE_TRAINER_ID": str(rank),
                "PADDLE_TRAINERS_NUM": str(world_size),
                "PADDLE_CURRENT_ENDPOINT": endpoints[rank],
                "PADDLE_TRAINER_ENDPOINTS": ",".join(endpoints),
            }

        return run_ranks(script, world_size, *args, env_of=env_of, timeout=300)

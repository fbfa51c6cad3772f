"""Paddle with an accelerator as its default device: the simulated one in simulated_npu.cc.

Paddle loads devices when it is imported, so device_checks.py runs in a process of its own.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import paddle
import pytest

HERE = Path(__file__).parent


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("c++"), reason="needs Linux, c++")
def test_on_a_simulated_accelerator(tmp_path):
    source, library = HERE / "simulated_npu.cc", tmp_path / "libsimulated_npu.so"
    include = f"-I{paddle.sysconfig.get_include()}"
    subprocess.run(["c++", "-w", "-shared", "-fPIC", include, source, "-o", library], check=True)
    # Paddle's stacks for NPUs turn strided kernels off.
    settings = {"CUSTOM_DEVICE_ROOT": str(tmp_path), "FLAGS_use_stride_kernel": "0"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "device_checks.py"]
    done = subprocess.run(
        command, cwd=HERE, env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr

import json
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest

from hyperinit.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} is no JSON"))


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as ending:
            status = ending.code
        result = Result(status, *capsys.readouterr())
        assert "Traceback" not in result.err
        return result

    return run


@pytest.fixture
def start(tmp_path):
    """Starts a command in a process of its own, after some Python statements."""
    started = []

    def run(*arguments, before="", **options):
        code = f"{before}\nimport runpy; runpy.run_module('hyperinit', run_name='__main__')"
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        command = [sys.executable, "-c", code, *map(str, arguments)]
        started.append(subprocess.Popen(command, cwd=tmp_path, text=True, **options))
        return started[-1]

    yield run
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def save(tmp_path):
    """Writes a file with the safetensors library."""
    from safetensors.numpy import save_file

    def write(name, tensors, **metadata):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        arrays = {key: np.array(value, order="C") for key, value in tensors.items()}
        save_file(arrays, path, metadata or None)
        return path

    return write


@pytest.fixture
def save_sparse(tmp_path):
    """Writes one large float32 tensor that takes no room: zeros, and the given last value."""

    def write(name, size, last=1.0):
        entry = {"dtype": "F32", "shape": [2, size // 8], "data_offsets": [0, size]}
        header = json.dumps({"w": entry}).encode()
        with open(tmp_path / name, "wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.seek(size - 4, 1)
            file.write(np.float32(last).tobytes())
        return tmp_path / name

    return write

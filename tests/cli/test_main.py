"""What all commands have in common."""

import os
import re
import shlex
import sys
from importlib.metadata import version

import numpy as np
import pytest

from hyperinit.cli import _parser

HOSTILE = "[red]a\x1b[2J\x9b\u202e\r\nb"


def test_version(cli):
    assert cli("--version") == (0, f"hyperinit {version('hyperinit')}\n", "")


@pytest.mark.parametrize("command", ["", "backends", "inspect", "convert", "diff"])
def test_help_has_examples_that_parse(cli, command):
    status, out, _ = cli(*command.split(), "--help")
    examples = re.findall(r"^  hyperinit ([^|\n]*)", out.partition("examples:")[2], re.MULTILINE)
    assert status == 0
    assert len(examples) >= 2
    for example in examples:
        assert _parser().parse_args(shlex.split(example)).run


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "examples:"),
        ("merge", 2, "invalid choice"),
        ("inspect absent", 1, "absent does not exist"),
        ("inspect Qwen/Qwen3-0.6B", 1, "write hf://Qwen/Qwen3-0.6B."),
        ("inspect . --json", 1, "There is no checkpoint"),
        ("inspect ''", 1, "is not a path"),
        ("inspect x --split wq", 2, "expected '*.wo.weight=1'"),
        ("convert absent out", 1, "absent does not exist"),
        ("convert x y --dtype int8", 2, "expected one of bfloat16"),
        ("convert x y --dtype float8_e5m2", 2, "expected one of bfloat16"),
        ("convert x y --dtype wide", 2, "expected one of bfloat16"),
        ("convert x y --max-shard-size 0", 2, "expected a size"),
        ("convert x y --max-shard-size big", 2, "expected a size"),
        ("diff absent absent", 2, "absent does not exist"),
        ("diff x y --rtol nan", 2, "expected a finite number"),
        ("diff x y --atol=-1", 2, "expected a finite number"),
    ],
)
def test_a_mistake_gets_a_message_and_a_status(cli, tmp_path, line, status, message):
    result = cli(*shlex.split(line))
    assert (result.status, result.out) == (status, "")
    assert message in result.err
    assert not os.listdir(tmp_path)


def test_a_fault_of_ours_is_not_taken_for_a_difference(monkeypatch, capsys):
    from hyperinit.cli import main, reading

    monkeypatch.setattr(reading, "select", lambda *_: 1 / 0)
    assert main(["diff", "a", "b"]) == 2
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_names_stay_text(cli, save):
    a, b = save("a", {HOSTILE: np.float32([1e9])}), save("b", {HOSTILE: np.float32([2])})
    for line in (["inspect", a], ["diff", a, b], ["convert", a, "c", "--dtype", "float16"]):
        result = cli(*line)
        assert r"[red]a\x1b[2J\x9b\u202e\r\nb" in result.out + result.err
        assert (result.out + result.err).replace("\n", "").isprintable()
    assert cli("inspect", "c", "--json").json["tensors"][0]["name"] == HOSTILE


def test_no_framework_is_imported_and_any_encoding_will_do(start, save):
    path = save("a", {"权重": np.zeros(2)})
    report = "print(sorted({'torch', 'paddle', 'mindspore'} & set(sys.modules)))"
    process = start(
        *("inspect", path),
        before=f"import atexit, sys; atexit.register(lambda: {report})",
        env={**os.environ, "PYTHONIOENCODING": "ascii"},
    )
    out, err = process.communicate(timeout=60)
    assert (process.returncode, err) == (0, "")
    assert r"\u6743\u91cd" in out
    assert out.endswith("\n[]\n")


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX pipes")
@pytest.mark.parametrize("line", ["inspect a", "--help"])
def test_a_closed_pipe_ends_it_quietly(start, save, line):
    save("a", {"w": np.zeros(2)})
    reader, writer = os.pipe()
    os.close(reader)
    process = start(*line.split(), stdout=writer, env={**os.environ, "PYTHONUNBUFFERED": ""})
    os.close(writer)
    assert process.communicate(timeout=60) == (None, "")
    assert process.returncode == 141


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_report_that_cannot_be_written_is_an_error(start, save):
    path = save("a", {"w": np.zeros(2)})
    with open("/dev/full", "w") as full:
        process = start("diff", path, path, stdout=full)
    [line] = process.communicate(timeout=60)[1].splitlines()
    assert "No space left" in line
    assert process.returncode == 2

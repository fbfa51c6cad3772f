"""Private. The ``hyperinit`` command, with one module for each subcommand."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from importlib.metadata import version
from typing import NoReturn

from hyperinit.cli import backends, convert, diff, inspect
from hyperinit.cli.output import Report, say, show
from hyperinit.core.errors import HyperinitError, HyperinitWarning

_EXAMPLES = """\
examples:
  hyperinit backends
  hyperinit inspect checkpoints/llama
  hyperinit convert checkpoints/step-1000 llama-bf16 --dtype bfloat16
  hyperinit diff checkpoints/step-1000 llama-bf16 --rtol 0.01

Only `backends` and `--like` import a framework. `hyperinit COMMAND --help` says more.
"""

# A shell reports a command that a signal ended as 128 plus the signal's number.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    failure = 1
    try:
        try:
            arguments = (parser := _parser()).parse_args(argv)
        finally:
            sys.stdout.flush()  # --help leaves from here, perhaps into a closed pipe.
        if arguments.run is None:
            parser.exit(2, parser.format_help())
        failure = arguments.failure
        # Only the report goes to standard output, whatever a plugin prints.
        with _plain_warnings(), _unwinding_on_signals(), redirect_stdout(sys.stderr):
            report: Report = arguments.run(arguments)
        show(report, as_json=arguments.json)
    except KeyboardInterrupt:
        say("interrupted")
        return _INTERRUPTED
    except BrokenPipeError:
        _drop_output()
        return _PIPE_CLOSED
    except (HyperinitError, OSError) as error:
        say(f"error: {error}")
        _drop_output()
        return failure
    except Exception:  # Python's own status, 1, would tell diff's caller "they differ".
        say(f"internal error. Please report it.\n{traceback.format_exc()}")
        return failure
    return report.status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="hyperinit",
        description="Look into, convert and compare checkpoints of any format and sharding.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"hyperinit {version('hyperinit')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    parser.set_defaults(run=None)
    for module in (backends, inspect, convert, diff):
        command = commands.add_parser(
            module.__name__.rpartition(".")[2],
            help=module.PURPOSE,
            description=module.__doc__,
            epilog=module.EXAMPLES,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # An abbreviation would break when an option is added.
        )
        command.set_defaults(run=module.run, failure=1)
        module.add_to(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


@contextmanager
def _plain_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("default", HyperinitWarning)
        warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
        yield


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """Clean up after ``kill`` and after a lost terminal, as after Ctrl-C. Respect ``nohup``."""

    def unwind(number: int, frame: object) -> NoReturn:
        raise SystemExit(128 + number)

    on_main_thread = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        for name in ("SIGTERM", "SIGHUP") if on_main_thread else ():
            if (number := getattr(signal, name, 0)) and signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, unwind))
        yield


def _drop_output() -> None:
    """What cannot be written would fail again, noisily, when Python exits."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

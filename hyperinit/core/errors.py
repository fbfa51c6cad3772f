"""Every error and warning that hyperinit raises."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterable

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


class HyperinitError(Exception):
    """The base of all our errors. Each also derives from the fitting built-in."""

    def __str__(self) -> str:
        return _printable(super().__str__())


class UsageError(HyperinitError, ValueError):
    """An argument has a value that cannot work."""


class UsageTypeError(HyperinitError, TypeError):
    """An argument is of the wrong kind."""


class UnknownNameError(HyperinitError, KeyError):
    """A checkpoint has no tensor of the given name."""


class RecipeError(HyperinitError, RuntimeError):
    """A tensor's initialisation cannot be recorded or reproduced."""


class BackendError(HyperinitError, RuntimeError):
    """A framework or plugin cannot be used."""


class CheckpointError(HyperinitError, OSError, ValueError):
    """A checkpoint is damaged, unsafe or cannot be read."""


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """There is no checkpoint at the given place."""


class MismatchError(HyperinitError, ValueError):
    """A checkpoint does not fit the model."""


class WeightsError(HyperinitError, RuntimeError):
    """A model's tensors are not fit to train with."""


class HyperinitWarning(UserWarning):
    """The category of all our warnings."""


def warn(message: str) -> None:
    """Warn at the nearest caller outside this package."""
    level, frame = 2, sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        level, frame = level + 1, frame.f_back
    warnings.warn(_printable(message), HyperinitWarning, stacklevel=level)


def _printable(text: str) -> str:
    """Names come from files, and a control character in one could rewrite the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def listing(names: Iterable[str], limit: int = 8) -> str:
    """Quote the first few names for a message, and count the rest."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + rest

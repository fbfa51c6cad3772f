"""What to do about a tensor that is missing, or stored in another shape."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from hyperinit.core.errors import UsageError, UsageTypeError
from hyperinit.core.layout.patterns import Patterns


def one_of(argument: str, value: object, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise UsageError(f"{argument} must be one of {list(choices)}, not {value!r}.")
    return value


class Policy:
    """One choice for all tensors, or choices by glob pattern, of which the first match wins."""

    def __init__(self, argument: str, value: object, choices: Sequence[str]) -> None:
        rules = value if isinstance(value, Mapping) else {"*": value}
        if not all(isinstance(pattern, str) for pattern in rules):
            raise UsageTypeError(f"The keys of {argument} are name patterns, unlike in {value!r}.")
        self._rules = {pattern: one_of(argument, each, choices) for pattern, each in rules.items()}
        self._patterns = Patterns(self._rules)

    def of(self, names: Sequence[str]) -> str:
        """The choice for a tensor, which may have several names."""
        return next((self._rules[pattern] for pattern in self._patterns.matching(names)), "error")

"""The ``dtype`` argument: one type for all floating-point parameters, or one for each name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from hyperinit.core.dtypes import DType, as_dtype, is_floating
from hyperinit.core.errors import UsageError, UsageTypeError, listing, warn
from hyperinit.core.filling.backend import TensorInfo
from hyperinit.core.layout.patterns import Patterns


class Casts:
    """The first pattern that matches wins. Buffers and unmatched tensors keep their own type."""

    def __init__(self, dtype: object) -> None:
        rules = dtype if isinstance(dtype, Mapping) else {"*": dtype}
        if not all(isinstance(pattern, str) for pattern in rules):
            raise UsageTypeError(f"The keys of dtype are name patterns, unlike in {dtype!r}.")
        self._rules = {pattern: _float_type(each) for pattern, each in rules.items()}
        self._patterns = Patterns(self._rules)
        self._idle = dict.fromkeys(pattern for pattern in self._rules if pattern != "*")
        self._has_patterns = bool(self._idle)

    def dtype_of(self, infos: Sequence[TensorInfo]) -> DType:
        """For one tensor, under all its names."""
        own = infos[0].spec.dtype
        if infos[0].kind != "parameter" or not is_floating(own):
            return own
        if not self._has_patterns:
            return own if (asked := self._rules.get("*")) is None else asked
        matching = self._patterns.matching([info.name for info in infos])
        for pattern in matching:
            self._idle.pop(pattern, None)
        asked = self._rules[matching[0]] if matching else None
        return own if asked is None else asked

    def warn_of_idle_patterns(self) -> None:
        if self._idle:
            warn(
                f"dtype's pattern {listing(self._idle)} matches no floating-point parameter of the "
                "model. Patterns match whole names, as in '*.norm.*'."
            )


def _float_type(dtype: object) -> DType | None:
    if dtype is None:
        return None
    if not is_floating(float_type := as_dtype(dtype)):
        raise UsageError(f"dtype must be a floating-point type, not {float_type}.")
    return float_type

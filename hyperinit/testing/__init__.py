"""The conformance suite for backends. It needs pytest. The submodules are private."""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{module}" for module in ("deferring", "filling", "loading", "sharding", "using"))
)

from hyperinit.testing.suite import ConformanceSuite  # noqa: E402

__all__ = ["ConformanceSuite"]

"""Joins the groups of tests into the class that a backend subclasses."""

from __future__ import annotations

import pytest

from hyperinit.testing.deferring import DeferringTests
from hyperinit.testing.filling import FillingTests
from hyperinit.testing.loading import LoadingTests
from hyperinit.testing.sharding import ShardingTests
from hyperinit.testing.using import UsingTests


@pytest.mark.filterwarnings("error::hyperinit.HyperinitWarning")
class ConformanceSuite(LoadingTests, ShardingTests, UsingTests, FillingTests, DeferringTests):
    """What hyperinit promises in every framework, as pytest tests.

    Subclass it under a name that starts with ``Test``, set ``backend``, and write the methods of
    `Framework` with the framework's own calls. They should not use hyperinit.
    """

    @pytest.fixture(autouse=True)
    def _expect_known_limits(self, request: pytest.FixtureRequest) -> None:
        if unknown := [name for name in self.limits if not hasattr(self, name)]:
            pytest.fail(f"limits names tests that do not exist: {unknown}")
        if reason := self.limits.get(request.function.__name__):
            request.applymarker(pytest.mark.xfail(reason=reason, strict=True))

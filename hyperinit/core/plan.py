"""Release 0.1 pickled a `ShardPlan` under this module's name."""

from hyperinit.core.layout.plans import ShardPlan

__all__ = ["ShardPlan"]

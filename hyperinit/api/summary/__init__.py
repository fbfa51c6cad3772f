"""What a model holds and what each rank will get. The other modules are imported on first use."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hyperinit.core.filling.targets import find_targets
from hyperinit.core.layout.plans import ShardPlan
from hyperinit.plugins import choice

if TYPE_CHECKING:
    from hyperinit.api.summary.overview import Overview


class Summary:
    """Prints as a table, and draws in a notebook. It does not keep the model alive."""

    def __init__(self, overview: Overview) -> None:
        self._overview = overview

    @property
    def bytes_per_rank(self) -> list[int]:
        """The bytes of parameters and buffers that each rank holds, indexed by rank."""
        return self._overview.bytes_per_rank

    def __repr__(self) -> str:
        from hyperinit.api.summary.table import as_table

        return as_table(self._overview)

    def _repr_html_(self) -> str:
        from hyperinit.api.summary.page import as_html

        return as_html(self._overview)


def summary(model: object, *, plan: ShardPlan | None = None) -> Summary:
    """Describe each tensor's shape, dtype, recipe and layout, without allocating any.

    Args:
        model: A model of any backend: deferred or real, sharded or not.
        plan: The layout of tensors that the framework's engine has not sharded. It needs no rank.
    """
    from hyperinit.api.summary.overview import overview_of

    backend = choice.owner_of(model, "model").adapter()
    rank = None
    if isinstance(plan, ShardPlan) and plan.rank is None and backend.rank() not in plan.mesh.ranks:
        rank = plan.mesh.ranks[0]
    targets = find_targets(backend, model, plan=plan, rank=rank)
    return Summary(overview_of(type(model).__name__, targets))

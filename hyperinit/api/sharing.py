"""The ``share`` argument of `load` and `materialize`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hyperinit.core.filling.backend import Backend
from hyperinit.core.filling.loop import Job
from hyperinit.core.filling.running import Sharing
from hyperinit.core.random.stream import Key
from hyperinit.plugins import choice
from hyperinit.plugins.registry import registry

if TYPE_CHECKING:
    from hyperinit.checkpoint.loading.sharing.group import Group


@dataclass
class _Reading:
    group: Group | None = None

    @property
    def has_other_ranks(self) -> bool:
        return self.group is not None

    def fill(
        self,
        backend: Backend,
        jobs: Sequence[Job],
        keys: Mapping[int, Key],
        advance: Callable[[int], None],
        remote: bool,
    ) -> int:
        from hyperinit.checkpoint.loading.sharing.streaming import fill_from_files

        return fill_from_files(self.group, backend, jobs, keys, advance, remote)


@contextmanager
def sharing(model: object, share: bool) -> Iterator[Sharing]:
    """With ``share``, all ranks enter together, and a failure on one is raised on all."""
    if not share:
        yield _Reading()
        return
    from hyperinit.checkpoint.loading.sharing.group import together

    # A training state may hold no model, and then any framework's process group will do.
    owner = choice.find_owner(model)
    candidates = [owner] if owner else [k for k in registry().backends.values() if k.imported]
    with together(known.adapter() for known in candidates) as group:
        yield _Reading(group)

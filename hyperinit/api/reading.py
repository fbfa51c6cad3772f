"""How `load` and `materialize` read files: alone, or with ``share`` together with other ranks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from hyperinit.core.filling.running import Reader
from hyperinit.plugins import choice
from hyperinit.plugins.registry import registry

if TYPE_CHECKING:
    from hyperinit.checkpoint.loading.sharing.group import Group


def _fill(group: Group | None, *arguments: Any) -> int:
    from hyperinit.checkpoint.loading.sharing.streaming import fill_from_files

    return fill_from_files(group, *arguments)


@contextmanager
def reader_for(model: object, share: bool) -> Iterator[Reader]:
    """With ``share``, all ranks enter together, and a failure on one is raised on all."""
    if not share:
        yield Reader(partial(_fill, None))
        return
    from hyperinit.checkpoint.loading.sharing.group import together

    # A training state may hold no model, and then any framework's process group will do.
    owner = choice.find_owner(model)
    candidates = [owner] if owner else [k for k in registry().backends.values() if k.imported]
    with together(known.adapter() for known in candidates) as group:
        yield Reader(partial(_fill, group), has_other_ranks=group is not None)

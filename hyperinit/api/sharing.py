"""The ``share`` argument of `load` and `materialize`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from hyperinit.core.filling.running import Sharing
from hyperinit.plugins import choice
from hyperinit.plugins.registry import registry


@contextmanager
def sharing(model: object, share: bool) -> Iterator[Sharing | None]:
    """With ``share``, all ranks enter together, and a failure on one is raised on all."""
    if not share:
        yield None
        return
    from hyperinit.checkpoint.loading.sharing.group import together
    from hyperinit.checkpoint.loading.sharing.streaming import stream

    # A training state may hold no model, and then any framework's process group will do.
    owner = choice.find_owner(model)
    candidates = [owner] if owner else [k for k in registry().backends.values() if k.imported]
    with together(known.adapter() for known in candidates) as group:
        yield None if group is None else partial(stream, group)

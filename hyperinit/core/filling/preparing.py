"""Makes ready what recipes will read, before anything is written."""

from __future__ import annotations

from collections.abc import Iterable

from hyperinit.core.filling.threads import reads_in_flight
from hyperinit.core.filling.workers import Workers, result_of
from hyperinit.core.layout import boxes
from hyperinit.core.recipes.base import Recipe
from hyperinit.core.recipes.external import External


def prepare_all(recipes: Iterable[Recipe], *, announce: bool = True) -> list[External]:
    """Make ready, and return, all that filling the recipes will read.

    Without ``announce``, other ranks may do the reading, so no store is told to expect it.
    """
    found: dict[External, None] = {}
    for root in recipes:
        seen, stack = set(), [(root, boxes.whole(root.shape))]
        while stack:
            recipe, box = need = stack.pop()
            if recipe.external and need not in seen and boxes.volume(box):
                seen.add(need)
                stack += recipe.needs(box)
                if isinstance(recipe, External):
                    found[recipe] = None
                    if announce:
                        recipe.expect(box)
    for store in dict.fromkeys(filter(None, (external.store for external in found))):
        store._require_unchanged()
    on_servers = []
    for external in found:
        if external.has_header and external.remote:
            on_servers.append(external)
        else:
            external.prepare()
    if on_servers:  # Each request waits for its answer, so several are made at once.
        with Workers(reads_in_flight()) as pool:
            for answer in [pool.submit(each.prepare) for each in on_servers]:
                result_of(answer)
    return list(found)

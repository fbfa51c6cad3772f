"""Puts a ``DTensor`` or ``ShardedTensor`` together from the shares that the ranks' files hold."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Sequence

from hyperinit.checkpoint.formats.ranks import are_copies
from hyperinit.checkpoint.formats.torch_shards import Held, is_ambiguous
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.io.ranges import Unreadable
from hyperinit.checkpoint.stored.chunks import assemble
from hyperinit.core.errors import CheckpointError
from hyperinit.core.layout.boxes import Shape
from hyperinit.core.recipes.base import Recipe


def wholes_of(where: CheckpointPath, name: str, found: Sequence[object]) -> list[Recipe] | None:
    """The whole tensor, or ``None`` if a part is missing.

    There are several if ranks that should be replicas are not: an engine may have dealt out
    experts, say, before it made a DTensor of each rank's.
    """
    if not (shares := _of_one_layout(where, name, found)):
        return None
    first = shares[0]
    if unreadable := next(filter(None, (share.unreadable for share in shares)), None):
        refused = copy.copy(unreadable)
        refused.shape = first.shape
        return [refused]
    mesh = tuple(max(along) + 1 for along in zip(*(s.coordinates for s in shares), strict=True))
    if is_ambiguous(first.cuts, mesh):
        advice = "Save it with torch.distributed.checkpoint, or as its full_tensor()."
        return [Unreadable(first.file, first.shape, "a DTensor with several strides", advice)]
    by_position = defaultdict(list)
    for share in shares:
        by_position[share.position].append(share)
    groups = list(by_position.values())
    if all(are_copies(same) for g in groups for same in zip(*(s.local for s in g), strict=True)):
        groups = [group[:1] for group in groups]
    if len(set(map(len, groups))) > 1:
        return None
    wholes = [_whole(where, name, replica, mesh) for replica in zip(*groups, strict=True)]
    return None if None in wholes else [whole for whole in wholes if whole]


def _of_one_layout(where: CheckpointPath, name: str, shares: Sequence[object]) -> list[Held]:
    held = [share for share in shares if isinstance(share, Held)]
    members = [share for share in held if share.local]
    layouts = {(share.kind, share.shape, share.cuts, len(share.coordinates)) for share in members}
    dtypes = {local.dtype for share in members for local in share.local}
    if len(held) < len(shares) or len(layouts) > 1 or len(dtypes) > 1:
        raise CheckpointError(
            f"The ranks' files in {where} differ in the shape, dtype or layout of {name!r}, so "
            "they are not from one save. Copy or download them again."
        )
    return members


def _whole(where: CheckpointPath, name: str, shares: Sequence[Held], mesh: Shape) -> Recipe | None:
    chunks = []
    for share in shares:
        if (own := share.chunks(mesh)) is None:
            return None
        chunks += own
    shape = shares[0].shape
    if sum(math.prod(recipe.shape) for _, recipe in chunks) < math.prod(shape):
        return None
    return assemble(where, name, shape, shares[0].local[0].dtype, chunks)

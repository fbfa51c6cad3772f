"""Step two: chooses among a folder's candidates, and passes none over in silence."""

from __future__ import annotations

import itertools
import logging
import re
from collections.abc import Sequence

from hyperinit.checkpoint.finding.diagnosis import no_checkpoint
from hyperinit.checkpoint.finding.headers import format_of, read_candidate
from hyperinit.checkpoint.finding.indexes import is_index, shards_of
from hyperinit.checkpoint.finding.listing import INDEX, USUAL_NAMES, Candidate, Standing
from hyperinit.checkpoint.formats.interface import CheckpointFormat
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.stored.contents import Contents
from hyperinit.core.errors import CheckpointError, listing, warn

_log = logging.getLogger(__name__)

_MAX_LOOKED_AT = 64  # rivals in one folder, each of which may cost a request
_SMALL_BYTES = 1 << 20
_TWINS = {"pytorch_model.bin", "tf_model.h5", "flax_model.msgpack", "rust_model.ot"}
# What PyTorch, Paddle, Megatron, DeepSpeed and LLaMA2-Accessory save beside the ranks' weights.
_BESIDE_RANKS = re.compile(
    r".*\.metadata|common\.pt|.*_states\.pt|.*\.(optimizer|other)\.pth|rank-specific.*"
)


def choose(
    folder: CheckpointPath,
    candidates: Sequence[Candidate],
    formats: Sequence[CheckpointFormat],
    wanted: str | None,
) -> Candidate:
    """The one with the strongest claim. A tie is an error, unless a convention breaks it."""
    for standing, equals in itertools.groupby(candidates, lambda each: each.standing):
        fit = [each for each in equals if _qualifies(each, formats, wanted)]
        if standing >= Standing.VARIANT:  # An index stands for its shards.
            fit = [each for each in fit if INDEX.fullmatch(each.name)] or fit
        if len(fit) > 1 and standing > Standing.WHOLE_FOLDER:
            raise CheckpointError(
                f"{folder} holds several checkpoints: {listing(each.name for each in fit)}. Give "
                "the path of one, or move the others away."
            )
        if fit:
            return fit[0]
    raise no_checkpoint(folder, wanted)


def _qualifies(
    candidate: Candidate, formats: Sequence[CheckpointFormat], wanted: str | None
) -> bool:
    """A file that is named like weights counts even if it is damaged, so that this is reported."""
    if candidate.standing is Standing.WHOLE_FOLDER:
        return True
    if candidate.standing is Standing.USUAL_NAME:
        return wanted in (None, USUAL_NAMES[candidate.name])
    if wanted or candidate.standing in (Standing.ANY_NAME, Standing.TRAINING_STATE):
        return any(format_of(file, formats) for file in _files(candidate) if file.is_file())
    return not all(path.is_folder() for path in candidate.paths)


def _files(candidate: Candidate) -> Sequence[CheckpointPath]:
    first = candidate.paths[0]
    return shards_of(first) if INDEX.fullmatch(first.name) and is_index(first) else candidate.paths


def warn_of_rivals(
    chosen: Candidate,
    contents: Contents,
    candidates: Sequence[Candidate],
    formats: Sequence[CheckpointFormat],
) -> None:
    """Name the other checkpoints. Only now is it known which files belong to the chosen one."""
    others = [c for c in candidates if c is not chosen and c.standing < Standing.USUAL_VARIANT]
    used = set(map(str, (*chosen.paths, *contents.shards)))
    others = [each for each in others if each.format or str(each.paths[0]) not in used]
    if twins := [each for each in others if _are_twins(chosen, each)]:
        _log.debug("Reading %r, and not %s.", chosen.name, listing(each.name for each in twins))
        others = [each for each in others if each not in twins]
    if not others:
        return
    if chosen.format or contents.format not in USUAL_NAMES.values():
        used.update(contents.files)  # Such a format reads files that were not chosen by name.
    if chosen.format:  # Ranks that hold only replicas are not among the used files.
        own = {_unnumbered(path.rpartition("/")[2]) for path in used}
        others = [
            each
            for each in others
            if _unnumbered(each.name) not in own and not _BESIDE_RANKS.fullmatch(each.name)
        ]
    others = [each for each in others if each.format or str(each.paths[0]) not in used]
    rivals = [each.name for each in others[:_MAX_LOOKED_AT] if _is_rival(each, used, formats)]
    if rivals:
        what = chosen.name if chosen.format else repr(chosen.name)
        warn(
            f"{contents.folder} holds more than one checkpoint. Reading {what}, and not "
            f"{listing(rivals, 3)}. To choose, give the path of a file or an index."
        )


def _are_twins(chosen: Candidate, other: Candidate) -> bool:
    """The hub's repositories hold one model in several formats, which transformers passes over."""
    twins = _TWINS - {chosen.title}
    return chosen.title in ("model.safetensors", "pytorch_model.bin") and other.title in twins


def _unnumbered(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _is_rival(candidate: Candidate, used: set[str], formats: Sequence[CheckpointFormat]) -> bool:
    """Whether it could have been read instead. If so, its files are added to ``used``."""
    if candidate.format:
        return True
    try:
        unused = [file for file in _files(candidate) if str(file) not in used]
        if not unused or not unused[0].is_file() or not format_of(unused[0], formats):
            return False
        # Any pickle is recognised, such as a vocabulary or a run's arguments.
        small = candidate.standing is Standing.ANY_NAME and unused[0].size <= _SMALL_BYTES
        if small and not read_candidate(candidate, formats).tensors:
            return False
    except CheckpointError:
        return False
    used.update(map(str, unused))
    return True

"""Loading one model, in two steps: every check, and then the writing."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from hyperinit.api.checkpoint_argument import as_stored, opened, read_entries
from hyperinit.api.layer_hooks import HookedLayers, hooked_layers
from hyperinit.api.library_rules import library_rules
from hyperinit.api.narrowing import warn_of_narrowing
from hyperinit.api.waiting_hooks import run_waiting
from hyperinit.checkpoint.io.mapping import Mapper
from hyperinit.checkpoint.loading import jobs
from hyperinit.checkpoint.loading.casting import dequantized_for
from hyperinit.checkpoint.loading.conventions import Conventions
from hyperinit.checkpoint.loading.deferring import set_recipes
from hyperinit.checkpoint.loading.extras import extras_of
from hyperinit.checkpoint.loading.fitting import Entry, Fitter, saver_in
from hyperinit.checkpoint.loading.names import Matches, match_names
from hyperinit.checkpoint.loading.planning import LoadPlan, Policies, plan_load
from hyperinit.checkpoint.loading.report import LoadReport
from hyperinit.checkpoint.stored.contents import Contents
from hyperinit.core.errors import UsageError
from hyperinit.core.filling import derived
from hyperinit.core.filling.garbage import pausing_collection
from hyperinit.core.filling.jobs import seeded
from hyperinit.core.filling.keys import warn_of_repeated_keys
from hyperinit.core.filling.running import Reader, run
from hyperinit.core.filling.targets import Target, find_targets, warn_if_renumbered
from hyperinit.core.layout.plans import ShardPlan
from hyperinit.core.names import Rename
from hyperinit.plugins import choice
from hyperinit.plugins.registry import KnownBackend, registry

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    """The keywords of `load`, once they are checked."""

    policies: Policies
    device: object = None
    dtype: object = None
    plan: ShardPlan | None = None
    rename: Rename = None
    saved_by: str | None = None
    add: bool = False
    defer: bool = False
    mmap: bool = False
    reader: Reader | None = None
    seed: int | None = None
    progress: bool | None = None


@pausing_collection
def prepare_load(
    known: KnownBackend,
    model: object,
    checkpoint: object,
    options: LoadOptions,
    *,
    without: Collection[int] = (),
    within: tuple[Contents, str] | None = None,
) -> Callable[[], LoadReport]:
    """Make every check, and return the call that writes.

    ``without`` has the ids of tensors to leave out. ``within`` says of which contents the
    checkpoint is a part, and which prefix its names have lost.
    """
    load, started = _Load(known, model, options, without), time.perf_counter()
    targets = load.find_targets()
    if options.defer:
        _refuse_real_model(targets)
    if options.rename is None:
        warn_if_renumbered(targets, loading=True)
    warn_of_narrowing(known, model, targets, options.dtype)
    names = [name for target in targets for name in target.names]
    source = opened(checkpoint)
    entries = dequantized_for(targets, read_entries(source, names, options.add))
    rules = library_rules(known, model, targets, entries, options.saved_by, load.find_targets)
    with rules as (targets, entries, optional), ExitStack() as undo:
        if hooked := hooked_layers(load.backend, model):
            extras = extras_of(source, as_stored, names, within)
            matches = load.match(targets, entries, _conventions_in(entries))
            entries = hooked.apply(targets, entries, matches, extras, options.rename, undo)
            excused = hooked.optional | {target.info.name for target in optional}
            load.hooked, targets = hooked, load.find_targets()
            optional = {target for target in targets if excused.intersection(target.own_names)}
        write = load.prepare(targets, entries, optional)
        if hooked and not options.add:
            hooked.warn_of_absent_extra_state(options.policies.missing)
        undo.pop_all()
        _log.debug("Opened and planned in %.3f s.", time.perf_counter() - started)
        return write


def load_entries(model: object, entries: Mapping[str, Entry], options: LoadOptions) -> LoadReport:
    """For a library's own loader, which has applied its rules, and calls no module's hooks."""
    load = _Load(choice.owner_of(model, "model"), model, options)
    targets = load.find_targets()
    return load.prepare(targets, entries, optional=set(targets))()


class _Load:
    def __init__(
        self, known: KnownBackend, model: Any, options: LoadOptions, without: Collection[int] = ()
    ) -> None:
        self.known, self.backend, self.model = known, known.adapter(), model
        self.options, self.without = options, without
        self.device = choice.real_device(options.device, known)
        self.hooked: HookedLayers | None = None

    def find_targets(self) -> list[Target]:
        options = self.options
        targets = find_targets(
            self.backend,
            self.model,
            device=self.device,
            dtype=options.dtype,
            plan=options.plan,
            rename=options.rename,
        )
        return [target for target in targets if id(target.info.tensor) not in self.without]

    def prepare(
        self, targets: list[Target], entries: Mapping[str, Entry], optional: Collection[Target] = ()
    ) -> Callable[[], LoadReport]:
        """``optional`` are tensors that may be absent."""
        own, savers = self.known.registration.conventions, _conventions_in(entries)
        matches = self.match(targets, entries, savers)
        _log_matches(targets, matches, len(entries), savers)
        fitter = Fitter(self.backend, targets, entries, own, savers, matches, self.options.defer)
        plan = plan_load(targets, matches, fitter, self.options.policies, optional)
        jobs.refuse_changes(targets, plan, self.device, self.options.add)
        jobs.refuse_partial_writes(self.backend, plan, self.options.add)
        plan.report.bytes_read = sum(fitter.reads)
        return partial(self._write, targets, plan)

    def match(
        self, targets: Sequence[Target], keys: Collection[str], savers: Mapping[str, Conventions]
    ) -> Matches:
        own = self.known.registration.conventions
        prefer_aliases = self.options.rename is None and self.known.name in savers
        return match_names(targets, keys, own, [*savers.values()], prefer_aliases=prefer_aliases)

    def _write(self, targets: Sequence[Target], plan: LoadPlan) -> LoadReport:
        backend, model, options = self.backend, self.model, self.options
        stale = derived.sources(plan.missing, () if options.add else plan.stored)
        derived.warn_of_stale(model, plan.initial, stale)
        derived.remember(model, {each: stale[each] for each in stale.keys() - plan.initial})
        if options.defer:
            plan, targets = set_recipes(backend, plan, options.add), ()

        initial = jobs.initial_jobs(plan, options.add)
        with seeded(backend, model, targets, initial, options.seed) as keys:
            if options.rename is None:
                warn_of_repeated_keys((job.target for job in initial), keys)
            if options.seed is None:
                jobs.warn_of_random_buffers(initial)
            work = jobs.all_jobs(backend, targets, plan, initial, options.add)
            mapped = Mapper().map if options.mmap else None
            plan.report.bytes_read += run(
                backend,
                work,
                keys,
                label="Loading",
                progress=options.progress,
                mapped=mapped,
                reader=options.reader,
            )
        jobs.copy_opaque(backend, plan)
        if self.hooked:
            self.hooked.wait_for_fill(plan.report)
        if not options.defer:
            backend.finish(model)
            filled = {job.target for job in work}
            waiting = [t for t in targets if t.deferred and t not in filled]
            run_waiting(backend, model, [name for each in waiting for name in each.own_names])
        return plan.report


def _log_matches(
    targets: Sequence[Target], matches: Matches, stored: int, savers: Collection[str]
) -> None:
    expected = sum(target.info.persistent or target in matches.copies for target in targets)
    saved_by = " and ".join(savers) or "an unknown framework"
    message = "Found %d of %d tensors among %d stored ones, saved by %s."
    _log.debug(message, len(matches.copies), expected, stored, saved_by)
    if any(matches.prefixes):
        _log.debug("The checkpoint has %r where the model has %r.", *matches.prefixes)


def _refuse_real_model(targets: Sequence[Target]) -> None:
    has_parameters = any(target.info.kind == "parameter" for target in targets)
    if has_parameters and not any(target.deferred for target in targets):
        raise UsageError(
            "defer=True needs a deferred model, and this one has its memory already. Build it "
            "under init_empty_weights(), or load it without defer."
        )


def _conventions_in(entries: Mapping[str, Entry]) -> dict[str, Conventions]:
    """Of each framework that saved some of the entries."""
    savers, known = sorted({*filter(None, map(saver_in, entries.values()))}), registry().backends
    for saver in savers:
        if saver not in known:
            raise UsageError(
                f"The checkpoint was saved by {saver!r}, whose way of storing weights is not known "
                f"here. Install its plugin, or pass saved_by= with one of {list(known)}."
            )
    return {saver: known[saver].registration.conventions for saver in savers}

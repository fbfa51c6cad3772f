"""Decides for each operator in a block whether to record it or to run it.

New tensors are meta tensors with a recipe. Small results that depend on neither randomness nor a
parameter are computed at once, so most of a constructor's arithmetic runs as it always does.
"""

from __future__ import annotations

import re
from typing import Any

import torch

from hyperinit.platforms.torch import internals, records, storages
from hyperinit.platforms.torch.arrays import CPU, with_index
from hyperinit.platforms.torch.calls import Call, swapped
from hyperinit.platforms.torch.innermost import BLOCKS
from hyperinit.platforms.torch.recording import TorchRecording
from hyperinit.platforms.torch.replay import replayed, results_of
from hyperinit.platforms.torch.seeding import warn_of_ignored_seed
from hyperinit.platforms.torch.shapes import infer
from hyperinit.platforms.torch.writes import fills_or_copies, portable_recipe
from hyperinit.plugins import Constant
from hyperinit.recording.replay import warn_of_draw_now

_SMALL = 1 << 16  # elements
_UNSTRIDED = re.compile("quantize|nested")
_RANGES = {"arange", "linspace", "logspace"}


class Recorder(internals.DispatchMode):
    def __init__(self, recording: TorchRecording) -> None:
        super().__init__()
        self.recording = recording

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with internals.without_torch_functions():
            if internals.is_faking() or BLOCKS.current is None:
                return func(*args, **(kwargs or {}))
            if torch.is_inference_mode_enabled() and (composite := internals.composite(func)):
                with self.on_this_thread():  # Without autograd, nothing has taken it apart yet.
                    return composite(*args, **(kwargs or {}))
            call = Call(func, args, kwargs or {})
            if any(map(internals.is_wrapper, call.tensors)):
                return self._on_wrappers(call)
            return self._on_plain(call)

    def _on_wrappers(self, call: Call) -> Any:
        """An operator on a DTensor is recorded on the whole tensor, as one process would run it."""
        if call.op.name in ("detach", "alias"):
            return NotImplemented
        wholes = {
            id(t): self.recording.whole(t) if internals.is_wrapper(t) else t for t in call.tensors
        }
        if any(whole is None for whole in wholes.values()):
            return NotImplemented
        ours = {id(wholes[id(tensor)]): tensor for tensor in call.written}
        result = self._on_plain(call.map(lambda tensor: wholes[id(tensor)]))
        source = call.tensors[0]
        if call.op.name in ("_to_copy", "clone") and internals.is_dtensor(source):
            return self._sharded_like(source, result)
        return swapped(result, lambda tensor: ours.get(id(tensor), tensor))

    def _sharded_like(self, source: Any, whole: torch.Tensor) -> torch.Tensor:
        """A cast or a copy keeps the layout, since it may take its source's place in a layer."""
        storage = self.recording.pending(whole)
        if storage is None:
            return whole
        storage.kept = True
        sharded: torch.Tensor = torch.empty_like(source, dtype=whole.dtype)
        records.link(sharded, whole)
        return sharded

    def _on_plain(self, call: Call) -> Any:
        if call.op.name == "set_" and len(call.tensors) == 2:
            target, data = call.tensors
            call = call.map(
                lambda each: each if each is target else self.recording.to_share(target, data)
            )
        if call.op.is_view:
            result = call.run()
            if call.op.name == "lift_fresh":  # how torch.tensor and from_numpy hand over data
                self.recording.add_real(result, [])
                if self.recording.defers() and result.numel():
                    self.recording.other_generators.warn_if_used()
            return self.recording.follow(result)
        if call.op.name == "is_pinned":  # Wrapper subclasses ask, and it needs no values.
            return call.run()
        if not call.op.is_aten:  # A collective, say, which writes memory without declaring it.
            return call.map(self._with_memory).run()
        if self._must_run(call):
            return self._run(call)
        try:
            returned = infer(call)
        except NotImplementedError:
            return self._run(call)
        results = results_of(call, returned)
        if not results or not all(map(storages.has_storage, results)):
            return self._run(call)
        return returned if self._record(call, results) else self._run(call)

    def _waits(self, call: Call) -> bool:
        """Whether the result depends on randomness, a checkpoint or a deferred parameter."""
        read = filter(None, map(self.recording.pending, call.read))
        return call.op.is_random or any(map(_passes_on_waiting, read))

    def _must_run(self, call: Call) -> bool:
        if call["layout"] not in (None, torch.strided) or _UNSTRIDED.search(call.op.name):
            return True
        if not all(map(storages.has_storage, call.tensors)):
            return True
        if call.has_own_generator and not any(map(self.recording.is_parameter, call.written)):
            return True  # A fixed random table, say, which checkpoints do not hold.
        if real := [tensor for tensor in call.written if not self.recording.pending(tensor)]:
            return not (self._waits(call) and all(map(self.recording.deferrable, real)))
        device = call["device"]
        if any(map(self.recording.pending, call.tensors)) or (
            device is not None and device.type == "meta"
        ):
            return False
        if not self.recording.defers():
            return True
        if call.op.name in _RANGES and not call.read:
            return all(abs(number) <= _SMALL for number in call.args)
        if call.op.creates:
            return 0 in (call["size"] or ())  # It is about to get other memory, as in torch.load.
        if call.op.is_random:
            return False
        older = not all(map(self.recording.storage_of, call.read))
        return older or (fills_or_copies(call) and not any(map(_is_expanded, call.read)))

    def _record(self, call: Call, results: list[torch.Tensor]) -> bool:
        """Give the results their recipes, unless they are better computed now."""
        deferred = [storage for tensor in call.read if (storage := self.recording.pending(tensor))]
        single = (
            portable_recipe(call, results[0], self.recording.read) if len(results) == 1 else None
        )
        lazy = call.written or (single is not None and (deferred or fills_or_copies(call)))
        if not (lazy or self._waits(call)) and all(map(_is_small, (*call.read, *results))):
            return False
        if call.has_own_generator:
            warn_of_ignored_seed()
        if single is not None:
            recipes = [single]
        else:
            read = set(map(id, call.read))
            inputs = [
                self.recording.read(tensor)
                if id(tensor) in read
                else Constant(tensor.shape, tensor.dtype, 0)
                for tensor in call.tensors
            ]
            recipes = replayed(call, inputs, results)
        derived = any(storage.parameter or storage.derived for storage in deferred)
        for number, (tensor, recipe) in enumerate(zip(results, recipes, strict=True)):
            if number < len(call.written):
                self.recording.write(tensor, recipe, derived)
            else:
                storage = self.recording.add(tensor, recipe, self._home(call))
                storage.derived = derived
                storage.incidental = self._is_incidental(call)
        return True

    def _is_incidental(self, call: Call) -> bool:
        if call["device"] is not None:
            return bool(call["device"].type != "meta")
        return all(
            storage.looks_real for storage in map(self.recording.pending, call.tensors) if storage
        )

    def _home(self, call: Call) -> torch.device:
        """Where plain construction would put the call's results."""
        if (device := call["device"]) is not None and device.type != "meta":
            return with_index(device)
        if not call.tensors and device is not None:
            return self.recording.reported_home
        known = zip(call.tensors, map(self.recording.storage_of, call.tensors), strict=True)
        homes = (storage.home if storage else tensor.device for tensor, storage in known)
        return next((home for home in homes if home.type != "cpu"), CPU)

    def _with_memory(self, tensor: torch.Tensor) -> torch.Tensor:
        """Only the host's memory can be lent while its tensor stays deferred."""
        if (storage := self.recording.pending(tensor)) is None:
            return tensor
        if storage.home == CPU:
            return storages.lend(tensor, storage)
        storages.make_real(storage, tensor)
        return tensor

    def _run(self, call: Call) -> Any:
        """Compute the deferred arguments, and run the operator for real."""
        read = set(map(id, call.read))

        def real(tensor: torch.Tensor) -> torch.Tensor:
            if (storage := self.recording.pending(tensor)) is None:
                return tensor
            if id(tensor) in read:
                return storages.compute(tensor, storage)
            return torch.empty_like(tensor, device=storage.home)

        actual = call.map(real, device=self._home(call))
        result = call.run_as(actual)
        for ours, theirs in zip(call.written, actual.written, strict=True):
            if ours is not theirs:
                self.recording.write(ours.resize_(theirs.shape), storages.snapshot(theirs))
        if call.op.is_random and not call.has_own_generator and self._makes_new_values(call):
            why = "wrote to memory that NumPy shares" if call.written else "cannot be deferred"
            warn_of_draw_now(call.op.name, why)
        self.recording.add_real(result, call.tensors)
        return result

    def _makes_new_values(self, call: Call) -> bool:
        """Whether it fills a tensor of this block, and not of a model that was real before."""
        return (
            any(map(self.recording.storage_of, call.written))
            if call.written
            else self.recording.defers()
        )


def _passes_on_waiting(storage: storages.TorchStorage) -> bool:
    recipe = storage.recipe
    return (
        storage.parameter or storage.derived or bool(recipe and (recipe.random or recipe.external))
    )


def _is_expanded(tensor: torch.Tensor) -> bool:
    return bool(tensor.numel() > max(_SMALL, storages.capacity(tensor)))


def _is_small(tensor: torch.Tensor) -> bool:
    return bool(tensor.numel() <= _SMALL)

"""Decides for each operator in a block whether to record it or to run it.

New tensors are meta tensors with a recipe. Small results that depend on neither randomness nor a
parameter are computed at once, so most of a constructor's arithmetic runs as it always does.
"""

from __future__ import annotations

import re
from typing import Any

import torch

from hyperinit.core.errors import warn
from hyperinit.platforms.torch import cells, internals
from hyperinit.platforms.torch.arrays import CPU
from hyperinit.platforms.torch.calls import Call, swapped
from hyperinit.platforms.torch.replay import replayed, results_of
from hyperinit.platforms.torch.shapes import infer
from hyperinit.platforms.torch.tracker import Tracker
from hyperinit.platforms.torch.writes import fills_or_copies, portable_recipe
from hyperinit.plugins import Constant
from hyperinit.recording.generators import OtherGenerators

_SMALL = 1 << 16  # elements
_UNSTRIDED = re.compile("quantize|nested")
_RANGES = {"arange", "linspace", "logspace"}


class Recorder(internals.DispatchMode):
    def __init__(self, tracker: Tracker) -> None:
        super().__init__()
        self.tracker = tracker
        self.other_generators = OtherGenerators()

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with internals.without_torch_functions():
            if internals.is_faking():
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
            id(t): self.tracker.whole(t) if internals.is_wrapper(t) else t for t in call.tensors
        }
        if any(whole is None for whole in wholes.values()):
            return NotImplemented
        ours = {id(wholes[id(tensor)]): tensor for tensor in call.written}
        result = self._on_plain(call.map(lambda tensor: wholes[id(tensor)]))
        return swapped(result, lambda tensor: ours.get(id(tensor), tensor))

    def _on_plain(self, call: Call) -> Any:
        if call.op.name == "set_" and len(call.tensors) == 2:
            target, data = call.tensors
            call = call.map(
                lambda each: each if each is target else self.tracker.to_share(target, data)
            )
        if call.op.is_view:
            result = call.run()
            if call.op.name == "lift_fresh":  # how torch.tensor and from_numpy hand over data
                self.tracker.add_real(result, [])
                if self.tracker.defers():
                    self.other_generators.warn_if_used()
            return self.tracker.follow(result)
        if not call.op.is_aten:  # A collective, say, which writes memory without declaring it.
            return call.map(
                lambda t: cells.lend(t, c) if (c := self.tracker.pending(t)) else t
            ).run()
        if self._must_run(call):
            return self._run(call)
        try:
            returned = infer(call)
        except NotImplementedError:
            return self._run(call)
        results = results_of(call, returned)
        if not results or not all(map(cells.has_storage, results)):
            return self._run(call)
        return returned if self._record(call, results) else self._run(call)

    def _waits(self, call: Call) -> bool:
        """Whether the result depends on randomness or on a deferred parameter."""
        read = filter(None, map(self.tracker.pending, call.read))
        return call.op.is_random or any(
            cell.parameter or cell.derived or (cell.recipe and cell.recipe.random) for cell in read
        )

    def _must_run(self, call: Call) -> bool:
        if call["layout"] not in (None, torch.strided) or _UNSTRIDED.search(call.op.name):
            return True
        if not all(map(cells.has_storage, call.tensors)):
            return True
        if call.has_own_generator and not any(map(self.tracker.is_parameter, call.written)):
            return True  # A fixed random table, say, which checkpoints do not hold.
        if real := [tensor for tensor in call.written if not self.tracker.pending(tensor)]:
            return not (self._waits(call) and all(map(self.tracker.deferrable, real)))
        device = call["device"]
        if any(map(self.tracker.pending, call.tensors)) or (
            device is not None and device.type == "meta"
        ):
            return False
        if not self.tracker.defers():
            return True
        if call.op.name in _RANGES and not call.read:
            return all(abs(number) <= _SMALL for number in call.args)
        if call.op.creates:
            return 0 in (call["size"] or ())  # It is about to get other memory, as in torch.load.
        if call.op.is_random:
            return False
        older = not all(map(self.tracker.cell, call.read))
        return older or (fills_or_copies(call) and not any(map(_is_expanded, call.read)))

    def _record(self, call: Call, results: list[torch.Tensor]) -> bool:
        """Give the results their recipes, unless they are better computed now."""
        deferred = [cell for tensor in call.read if (cell := self.tracker.pending(tensor))]
        single = portable_recipe(call, results[0], self.tracker.read) if len(results) == 1 else None
        lazy = call.written or (single is not None and (deferred or fills_or_copies(call)))
        if not (lazy or self._waits(call)) and all(map(_is_small, (*call.read, *results))):
            return False
        if single is not None:
            recipes = [single]
        else:
            read = set(map(id, call.read))
            inputs = [
                self.tracker.read(tensor)
                if id(tensor) in read
                else Constant(tensor.shape, tensor.dtype, 0)
                for tensor in call.tensors
            ]
            recipes = replayed(call, inputs, results)
        derived = any(cell.parameter or cell.derived for cell in deferred)
        for number, (tensor, recipe) in enumerate(zip(results, recipes, strict=True)):
            if number < len(call.written):
                self.tracker.write(tensor, recipe, derived)
            else:
                cell = self.tracker.add(tensor, recipe, self._home(call))
                cell.derived = derived
                cell.incidental = self._is_incidental(call)
        return True

    def _is_incidental(self, call: Call) -> bool:
        if call["device"] is not None:
            return bool(call["device"].type != "meta")
        return all(cell.looks_real for cell in map(self.tracker.pending, call.tensors) if cell)

    def _home(self, call: Call) -> torch.device:
        if call["device"] is not None and call["device"].type != "meta":
            return call["device"]
        homes = (cell.home if (cell := self.tracker.cell(t)) else t.device for t in call.tensors)
        return next((home for home in homes if home.type != "cpu"), CPU)

    def _run(self, call: Call) -> Any:
        """Compute the deferred arguments, and run the operator for real."""
        read = set(map(id, call.read))

        def real(tensor: torch.Tensor) -> torch.Tensor:
            if (cell := self.tracker.pending(tensor)) is None:
                return tensor
            if id(tensor) in read:
                return cells.compute(tensor, cell)
            return torch.empty_like(tensor, device=cell.home)

        actual = call.map(real, device=self._home(call))
        result = call.run_as(actual)
        for ours, theirs in zip(call.written, actual.written, strict=True):
            if ours is not theirs:
                self.tracker.write(ours.resize_(theirs.shape), cells.snapshot(theirs))
        if call.op.is_random and not call.has_own_generator and self._makes_new_values(call):
            why = "wrote to memory that NumPy shares" if call.written else "cannot be deferred"
            warn(
                f"{call.op.name} {why}, so it drew from PyTorch's generator now, and "
                "materialize's seed has no effect on it."
            )
        self.tracker.add_real(result, call.tensors)
        return result

    def _makes_new_values(self, call: Call) -> bool:
        """Whether it fills a tensor of this block, and not of a model that was real before."""
        return any(map(self.tracker.cell, call.written)) if call.written else self.tracker.defers()


def _is_expanded(tensor: torch.Tensor) -> bool:
    return bool(tensor.numel() > max(_SMALL, cells.capacity(tensor)))


def _is_small(tensor: torch.Tensor) -> bool:
    return bool(tensor.numel() <= _SMALL)

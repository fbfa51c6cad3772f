"""Decides for each operator in a block whether to record it or to run it.

New tensors are meta tensors with a recipe. Small results that depend on neither randomness nor a
parameter are computed at once, so most of a constructor's arithmetic runs as it always does.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable
from typing import Any

import torch

from hyperinit.core.errors import warn
from hyperinit.core.generators import OtherGenerators
from hyperinit.platforms.torch import cells, entries, internals, ledger
from hyperinit.platforms.torch.arrays import CPU
from hyperinit.platforms.torch.calls import Call, swapped, tensors_in
from hyperinit.platforms.torch.cells import Cell
from hyperinit.platforms.torch.replay import replayed, results_of
from hyperinit.platforms.torch.shapes import infer
from hyperinit.platforms.torch.writes import fills_or_copies, portable_recipe
from hyperinit.plugins import Constant, Recipe, Unknown

_SMALL = 1 << 16  # elements
_UNSTRIDED = re.compile("quantize|nested")
_RANGES = {"arange", "linspace", "logspace"}


class Recorder(internals.DispatchMode):
    """One thread's recording, which lasts as long as its outermost block on the meta device."""

    def __init__(self, defers: Callable[[], bool]) -> None:
        super().__init__()
        self.defers = defers  # False while an inner block asks for real tensors
        self.cells: weakref.WeakSet[Cell] = weakref.WeakSet()
        self.sharded: list[tuple[torch.Tensor, entries.Entry]] = []
        self.session = cells.Session(open=True)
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

    def cell(self, tensor: torch.Tensor) -> Cell | None:
        """The cell of a deferred tensor, or of a real one that this recording may yet defer."""
        cell = cells.cell_of(tensor)
        if cell is not None and cell.session is self.session:
            return cell
        if cell is None and tensor.is_meta and cells.has_storage(tensor):
            unknown = Unknown((cells.capacity(tensor),), tensor.dtype, entries.NO_RECIPE)
            cells.attach(tensor, cell := Cell(unknown, derived=True))
            entries.watch(tensor)  # It may be the local tensor of a DTensor.
        if cell is None or not (tensor.is_meta or entries.entries_of(cell)):
            return None
        entries.notice_missed_writes(cell)  # It is from an earlier block, and now is ours.
        cell.session = self.session
        self.cells.add(cell)
        return cell

    def pending(self, tensor: torch.Tensor) -> Cell | None:
        """The cell of a tensor whose values are a recipe."""
        cell = self.cell(tensor)
        return cell if cell is not None and cell.recipe is not None else None

    def is_parameter(self, tensor: torch.Tensor) -> bool:
        cell = self.cell(tensor)
        return isinstance(tensor, torch.nn.Parameter) or bool(cell and cell.parameter)

    def deferrable(self, tensor: torch.Tensor) -> bool:
        """Real memory cannot wait if it is older than the block, or if NumPy shares it."""
        cell = self.cell(tensor)
        return cell is not None and (
            cell.recipe is not None or tensor.untyped_storage().resizable()
        )

    def whole(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The plain, global tensor that a deferred DTensor was made from."""
        if not (internals.is_dtensor(tensor) and tensor.is_meta):
            return None
        link = entries.link_of(tensor)
        if not self.sharded or link is None or link.whole is None:
            self.sharded = list(ledger.sharded_tensors())
            link = entries.link_of(tensor)
        return link.whole if link else None

    def read(self, tensor: torch.Tensor) -> Recipe:
        cell = self.pending(tensor)
        return cells.read(tensor, cell) if cell else cells.snapshot(tensor)

    def write(self, tensor: torch.Tensor, recipe: Recipe, derived: bool = False) -> None:
        cell = self.cell(tensor)
        assert cell is not None
        cells.write(tensor, cell, recipe)
        cell.derived = derived or (cell.derived and cell.recipe is not recipe)
        entries.notice_local_write(tensor)

    def add(self, tensor: torch.Tensor, recipe: Recipe | None, home: torch.device) -> Cell:
        """Start a cell for a new tensor: a meta one with a recipe, or a real one without."""
        cell = Cell(recipe, home, self.session, handles=[weakref.ref(tensor)])
        cells.start(tensor, cell)
        self.cells.add(cell)
        return cell

    def add_real(self, result: Any, inputs: list[torch.Tensor]) -> None:
        """Note the fresh memory among a result's real tensors."""
        if not self.defers():
            return
        old = [each.untyped_storage() for each in inputs if cells.has_storage(each)]
        for tensor in filter(cells.has_storage, tensors_in([result])):
            fresh = all(tensor.untyped_storage() is not storage for storage in old)
            if fresh and not tensor.is_meta and self.cell(tensor) is None:
                self.add(tensor, None, tensor.device)

    def to_share(self, tensor: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
        """``data`` on the device of ``tensor``, which is about to take over its storage."""
        old, cell = self.cell(tensor), self.cell(data)
        if old is None and not tensor.is_meta:
            return cells.compute(data, cell) if cell and cell.recipe else data
        if tensor.is_meta != data.is_meta:
            cell = cell or Cell(None, data.device, self.session)
            cell.recipe = cell.recipe or cells.storage_values(data, copy=True)
            data = cells.stand_in(data, cell, tensor.device)
            self.cells.add(cell)
        if old and cell and cell.recipe:
            cell.parameter |= old.parameter or isinstance(tensor, torch.nn.Parameter)
            cell.kept |= old.kept
        return data

    def defer(self, tensor: torch.Tensor) -> Cell:
        """Make a tensor meta, with those of this block that share its memory."""
        shared = not self.deferrable(tensor)
        cell = self.cell(tensor) or Cell(None, tensor.device, self.session)
        if cell.recipe is None:
            cell.recipe = values = cells.storage_values(tensor, copy=False)
            cell.lent = values.array if shared else None
            self.cells.add(cell)
        cells.make_meta(cell, tensor)
        return cell

    def settle(self, cell: Cell, *tensors: torch.Tensor) -> None:
        """Make a storage's tensors meta if they must wait, and else real."""
        if cell.waits:
            cells.make_meta(cell, *tensors)
        else:
            self.realize(cell, *tensors)

    def realize(self, cell: Cell, *tensors: torch.Tensor) -> None:
        if cell.recipe is not None and (real := cells.make_real(cell, *tensors)):
            self.add(real[0], None, cell.home).entries = cell.entries
            self.follow(real[1:])

    def follow(self, result: Any) -> Any:
        """Note further tensors on known storages, which have to become real with them."""
        for tensor in tensors_in([result]):
            cell = cells.cell_of(tensor)
            if cell is not None and not cell.parameter and type(tensor) is not torch.nn.Parameter:
                cell.handles.append(weakref.ref(tensor))
        return result

    def _on_wrappers(self, call: Call) -> Any:
        """An operator on a DTensor is recorded on the whole tensor, as one process would run it."""
        if call.op.name in ("detach", "alias"):
            return NotImplemented
        wholes = {id(t): self.whole(t) if internals.is_wrapper(t) else t for t in call.tensors}
        if any(whole is None for whole in wholes.values()):
            return NotImplemented
        ours = {id(wholes[id(tensor)]): tensor for tensor in call.written}
        result = self._on_plain(call.map(lambda tensor: wholes[id(tensor)]))
        return swapped(result, lambda tensor: ours.get(id(tensor), tensor))

    def _on_plain(self, call: Call) -> Any:
        if call.op.name == "set_" and len(call.tensors) == 2:
            target, data = call.tensors
            call = call.map(lambda each: each if each is target else self.to_share(target, data))
        if call.op.is_view:
            result = call.run()
            if call.op.name == "lift_fresh":  # how torch.tensor and from_numpy hand over data
                self.add_real(result, [])
                if self.defers():
                    self.other_generators.warn_if_used()
            return self.follow(result)
        if not call.op.is_aten:  # A collective, say, which writes memory without declaring it.
            return call.map(lambda t: cells.lend(t, c) if (c := self.pending(t)) else t).run()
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
        read = filter(None, map(self.pending, call.read))
        return call.op.is_random or any(
            cell.parameter or cell.derived or (cell.recipe and cell.recipe.random) for cell in read
        )

    def _must_run(self, call: Call) -> bool:
        if call["layout"] not in (None, torch.strided) or _UNSTRIDED.search(call.op.name):
            return True
        if not all(map(cells.has_storage, call.tensors)):
            return True
        if call.has_own_generator and not any(map(self.is_parameter, call.written)):
            return True  # A fixed random table, say, which checkpoints do not hold.
        if real := [tensor for tensor in call.written if not self.pending(tensor)]:
            return not (self._waits(call) and all(map(self.deferrable, real)))
        device = call["device"]
        if any(map(self.pending, call.tensors)) or (device is not None and device.type == "meta"):
            return False
        if not self.defers():
            return True
        if call.op.name in _RANGES and not call.read:
            return all(abs(number) <= _SMALL for number in call.args)
        if call.op.creates:
            return 0 in (call["size"] or ())  # It is about to get other memory, as in torch.load.
        if call.op.is_random:
            return False
        older = not all(map(self.cell, call.read))
        return older or (fills_or_copies(call) and not any(map(_is_expanded, call.read)))

    def _record(self, call: Call, results: list[torch.Tensor]) -> bool:
        """Give the results their recipes, unless they are better computed now."""
        deferred = [cell for tensor in call.read if (cell := self.pending(tensor))]
        single = portable_recipe(call, results[0], self.read) if len(results) == 1 else None
        lazy = call.written or (single is not None and (deferred or fills_or_copies(call)))
        if not (lazy or self._waits(call)) and all(map(_is_small, (*call.read, *results))):
            return False
        if single is not None:
            recipes = [single]
        else:
            read = set(map(id, call.read))
            inputs = [
                self.read(tensor) if id(tensor) in read else Constant(tensor.shape, tensor.dtype, 0)
                for tensor in call.tensors
            ]
            recipes = replayed(call, inputs, results)
        derived = any(cell.parameter or cell.derived for cell in deferred)
        for number, (tensor, recipe) in enumerate(zip(results, recipes, strict=True)):
            if number < len(call.written):
                self.write(tensor, recipe, derived)
            else:
                cell = self.add(tensor, recipe, self._home(call))
                cell.derived = derived
                cell.incidental = self._is_incidental(call)
        return True

    def _is_incidental(self, call: Call) -> bool:
        if call["device"] is not None:
            return bool(call["device"].type != "meta")
        return all(cell.looks_real for cell in map(self.pending, call.tensors) if cell)

    def _home(self, call: Call) -> torch.device:
        if call["device"] is not None and call["device"].type != "meta":
            return call["device"]
        homes = (cell.home if (cell := self.cell(t)) else t.device for t in call.tensors)
        return next((home for home in homes if home.type != "cpu"), CPU)

    def _run(self, call: Call) -> Any:
        """Compute the deferred arguments, and run the operator for real."""
        read = set(map(id, call.read))

        def real(tensor: torch.Tensor) -> torch.Tensor:
            if (cell := self.pending(tensor)) is None:
                return tensor
            if id(tensor) in read:
                return cells.compute(tensor, cell)
            return torch.empty_like(tensor, device=cell.home)

        actual = call.map(real, device=self._home(call))
        result = call.run_as(actual)
        for ours, theirs in zip(call.written, actual.written, strict=True):
            if ours is not theirs:
                self.write(ours.resize_(theirs.shape), cells.snapshot(theirs))
        if call.op.is_random and not call.has_own_generator and self._makes_new_values(call):
            why = "wrote to memory that NumPy shares" if call.written else "cannot be deferred"
            warn(
                f"{call.op.name} {why}, so it drew from PyTorch's generator now, and "
                "materialize's seed has no effect on it."
            )
        self.add_real(result, call.tensors)
        return result

    def _makes_new_values(self, call: Call) -> bool:
        """Whether it fills a tensor of this block, and not of a model that was real before."""
        return any(map(self.cell, call.written)) if call.written else self.defers()


def _is_expanded(tensor: torch.Tensor) -> bool:
    return bool(tensor.numel() > max(_SMALL, cells.capacity(tensor)))


def _is_small(tensor: torch.Tensor) -> bool:
    return bool(tensor.numel() <= _SMALL)

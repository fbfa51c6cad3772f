"""Programs that read and write one parameter through chains of views."""

import numpy as np

from tests.programs.dialects import NUMPY
from tests.programs.generator import NUMBERS, Dice


def _index(dice, shape):
    def part(size):
        start = dice.below(size)
        stop = start + 1 + dice.below(size - start)
        return dice.pick(
            [
                ":",
                f"{start}",
                f"{start - size}",
                f"{start}:{stop}",
                f"{start - size}:",
                f"{start}::2",
            ]
        )

    if dice.chance(0.2):
        return f"..., {part(shape[-1])}"
    parts = [part(size) for size in shape[: 1 + dice.below(len(shape))]]
    if dice.chance(0.15):
        parts.insert(dice.below(len(parts) + 1), "None")
    return ", ".join(parts)


def _reshaped(dice, size):
    first = dice.pick([n for n in range(1, size + 1) if size % n == 0])
    return dice.pick([(size,), (first, size // first), (first, -1)])


def _step(dice, code, array, to_write):
    """Code for a view of ``code``. It has a dimension at least, so NumPy gives no scalar."""
    shape, axis = array.shape, dice.below(array.ndim)
    start, order = dice.below(shape[axis]), sorted(range(array.ndim), key=lambda _: dice.below(99))
    parts = dice.pick([n for n in range(1, shape[axis] + 1) if shape[axis] % n == 0])
    forms = [
        *[f"@[{_index(dice, shape)}]"] * 3,
        *[f"permute(@, {tuple(order)})"] * 2,
        f"narrow(@, {axis}, {start}, {1 + dice.below(shape[axis] - start)})",
        f"chunk(@, {parts}, {axis})[{dice.below(parts)}]",
        f"unbind(@, {axis})[{start}]",
        f"unsqueeze(@, {axis})",
        *["@.T"] * (array.ndim == 2),
        # Frameworks differ on which other reshapes are views.
        *[f"@.reshape({_reshaped(dice, array.size)})"]
        * 2
        * (array.flags.c_contiguous or not to_write),
        *[f"broadcast(@, {(2, *shape)})"] * (not to_write),
    ]
    form = dice.pick(forms)
    view = eval(form.replace("@", "x"), NUMPY | {"x": array})
    return (form.replace("@", code), view) if 1 <= view.ndim <= 4 else (code, array)


def _chain(dice, starts, to_write):
    code, array = dice.pick(starts)
    for _ in range(1 + dice.below(3)):
        code, array = _step(dice, code, array, to_write)
    return code, array


def program(seed):
    dice = Dice(seed)
    shape = tuple(dice.pick([2, 3, 4, 6]) for _ in range(dice.pick([1, 2, 2, 3, 3])))
    first = dice.pick([f"randn({shape})", f"table({shape}, 0)"])
    lines = ["m = Layer()", f"m.weight = parameter({first})"]
    views = [("data(m.weight)", np.empty(shape))]
    for number in range(1 + dice.below(4)):
        code, array = _chain(dice, views, to_write=True)
        views.append((view := f"view{number}", array))
        values = dice.pick([f"rand({array.shape})", f"table({array.shape}, {number + 1})"])
        writes = [
            f"{dice.pick(['fill_', 'scale_'])}({view}, {dice.pick(NUMBERS)})",
            f"{dice.pick(['copy_', 'add_'])}({view}, {values})",
            f"normal_({view}, 0, 1)",
            f"{view}[{_index(dice, array.shape)}] = {dice.pick(NUMBERS)}",
        ]
        lines += [f"{view} = {code}", dice.pick(writes)]
    for leaf in ("bias", "gain"):
        lines.append(f"m.{leaf} = parameter(clone({_chain(dice, views, to_write=False)[0]}))")
    return "\n    ".join(["with block():", *lines]) + f"\nfill(m, seed={seed})"

"""Plain text for people, here and on the command line. It adds nothing but ASCII."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from hyperinit.core.layout.boxes import Shape


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot steer a terminal or break a line."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def size_text(count: int) -> str:
    size, units = float(count), ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]
    while size >= 1023.5 and len(units) > 1:
        size, units = size / 1024, units[1:]
    return f"{size:{'.3g' if size < 999 else '.0f'}} {units[0]}"


def shape_text(shape: Shape) -> str:
    return str(list(shape))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def number_ranges(numbers: Iterable[int]) -> list[str]:
    """Such as ``["0-3", "7", "10,12,...,30"]``."""
    ordered, ranges, first = sorted(numbers), [], 0
    while first < len(ordered):
        last = min(first + 1, len(ordered) - 1)
        step = ordered[last] - ordered[first]
        while last + 1 < len(ordered) and ordered[last + 1] - ordered[last] == step:
            last += 1
        if step == 1:
            ranges.append(f"{ordered[first]}-{ordered[last]}")
        elif last - first >= 4:
            ranges.append(f"{ordered[first]},{ordered[first + 1]},...,{ordered[last]}")
        else:
            ranges.append(str(ordered[last := first]))
        first = last + 1
    return ranges


def ranks_text(ranks: Iterable[int]) -> str:
    ranges = number_ranges(ranks)
    if len(ranges) > 4:
        ranges[3:-1] = ["..."]
    return ",".join(ranges).replace(",", ", ")


def aligned(header: Sequence[str], rows: Iterable[Sequence[str]], right: Collection[str]) -> str:
    """A table without its empty columns. Lines are never cut, so that names can be searched."""
    from rich.cells import cell_len

    columns = []
    for title, *cells in zip(header, *rows, strict=True):
        if any(cells):
            texts = [printable(text) for text in (title, *cells)]
            width = max(map(cell_len, texts))
            texts.insert(1, "-" * width if title else "")
            padded = ((text, " " * (width - cell_len(text))) for text in texts)
            columns.append([pad + text if title in right else text + pad for text, pad in padded])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))

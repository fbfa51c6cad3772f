"""A summary as HTML, with no script and no outside resource."""

from __future__ import annotations

import html
import itertools
from collections.abc import Iterator

from hyperinit.api.summary import blocks, shares, table, text
from hyperinit.api.summary.blocks import Band
from hyperinit.api.summary.overview import Concern, Layout, Overview
from hyperinit.api.summary.style import STYLE
from hyperinit.api.summary.text import counted, size_text

_MOST_BARS = 8
_MOST_PICTURES = 24
_CAPTION_NAMES = 3


def as_html(overview: Overview) -> str:
    title = f"<b>{_escaped(overview.title)}</b> {_escaped(table.meshes_text(overview))}"
    parts = [
        f'<div class="hi-title">{title}</div>',
        *(_div("hi-line", line) for line in table.totals(overview)),
        _table(overview),
        *(
            f'<div class="hi-line">{_tag(concern, concern)}{_escaped(note)}</div>'
            for concern, note in table.notes(overview)
        ),
    ]
    if overview.meshes:
        parts += [_div("hi-heading", "Bytes per rank"), _bars(overview)]
    if pictures := "".join(_pictures(overview)):
        parts.append(_div("hi-heading", "Which rank holds which block"))
        parts.append(f'<div class="hi-pictures">{pictures}</div>')
    # Notebooks would typeset a name with dollar signs as mathematics.
    classes = "hyperinit tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}"><style>{STYLE}</style>{"".join(parts)}</div>'


def _escaped(words: str) -> str:
    """In ASCII, which reads the same whatever encoding the page declares."""
    return html.escape(text.printable(words)).encode("ascii", "xmlcharrefreplace").decode()


def _div(kind: str, words: str) -> str:
    return f'<div class="{kind}">{_escaped(words)}</div>'


def _tag(concern: Concern, words: str) -> str:
    return f'<span class="hi-tag hi-{concern.replace(" ", "-")}">{_escaped(words)}</span>'


def _colour(rank: int) -> str:
    """Neighbours differ most at the golden angle. All are light enough for dark text."""
    return f"background:hsl({(212 + rank * 137.508) % 360:.0f},62%,76%)"


def _table(overview: Overview) -> str:
    titles, cells = table.column_titles(overview), list(table.cells(overview))
    shown = [any(column) for column in zip(*cells, strict=True)]

    def middle(element: str, texts: list[str]) -> str:
        return "".join(
            f'<{element} class="{_cell_class(title, words)}">{_escaped(words)}</{element}>'
            for title, words in itertools.compress(zip(titles, texts, strict=True), shown)
        )

    lines = []
    for row, row_cells in zip(overview.rows, cells, strict=True):
        names = [_div("hi-name", name) for name in row.names]
        names += [_div("hi-name hi-faint", f"= {tie}") for tie in row.ties]
        tags = [_tag(concern, table.concern_tag(row, concern)) for concern in row.concerns]
        lines.append(
            f"<tr><td>{''.join(names)}</td>{middle('td', row_cells)}"
            f'<td class="hi-recipe">{"".join(tags)}{_escaped(table.recipe_text(row))}</td></tr>'
        )
    head = f"<thead><tr><th>tensor</th>{middle('th', titles)}<th>recipe</th></tr></thead>"
    return f'<div class="hi-scroll"><table>{head}<tbody>{"".join(lines)}</tbody></table></div>'


def _cell_class(title: str, words: str) -> str:
    return "hi-number" if title in table.NUMERIC else "hi-faint" if words == "Replicate" else ""


def _bars(overview: Overview) -> str:
    """A bar for each rank, or on a large mesh for each group of equally full ones."""
    held = overview.bytes_per_rank
    groups = [[rank] for rank in overview.ranks]
    each_its_own = len(groups) <= _MOST_BARS
    if not each_its_own:
        ordered = sorted(overview.ranks, key=lambda rank: -held[rank])
        groups = [
            list(alike) for _, alike in itertools.groupby(ordered, lambda r: size_text(held[r]))
        ]
    rest = groups[_MOST_BARS - 1 :] if len(groups) > _MOST_BARS else []
    if rest:
        groups[_MOST_BARS - 1 :] = [[rank for ranks in rest for rank in ranks]]
    bars, most = [], max(held) or 1
    for ranks in groups:
        size = held[ranks[0]]
        style = f"width:{100 * size / most:.1f}%;{_colour(ranks[0] * each_its_own)}"
        bars += [
            _div("hi-faint", _ranks(ranks)),
            f'<div class="hi-track"><div style="{style}"></div></div>',
            _div("hi-number", "up to " * (len(rest) > 0 and ranks is groups[-1]) + size_text(size)),
        ]
    return f'<div class="hi-bars">{"".join(bars)}</div>'


def _ranks(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {text.ranks_text(ranks)}"


def _pictures(overview: Overview) -> Iterator[str]:
    """One for each layout that is split, the largest first if there are too many."""
    names: dict[Layout, list[str]] = {}
    for row in overview.rows:
        if row.layout.elements and blocks.split_dims(row.layout.spec):
            names.setdefault(row.layout, []).extend(row.names)
    largest = sorted(names, key=lambda layout: -layout.nbytes)[:_MOST_PICTURES]
    yield from (_picture(layout, names[layout]) for layout in names if layout in largest)
    if len(names) > len(largest):
        yield _div("hi-faint", f"and {counted(len(names) - len(largest), 'smaller layout')}")


def _picture(layout: Layout, names: list[str]) -> str:
    spec = layout.spec
    dims = blocks.drawn_dims(spec)
    about = text.shape_text(spec.shape)
    if len(spec.shape) > 2:
        about += f", dimension {dims[0]} down and {dims[1]} across"
    if unseen := [dim for dim in blocks.split_dims(spec) if dim not in dims]:
        about += f", also split along {' and '.join(map(str, unseen))}"
    caption = [_div("hi-name", name) for name in names[:_CAPTION_NAMES]]
    if len(names) > _CAPTION_NAMES:
        caption[-1] = _div("hi-name", f"and {len(names) - _CAPTION_NAMES + 1} more")
    grid = _grid(layout, dims)
    return f'<div class="hi-picture">{"".join(caption)}{_div("hi-faint", about)}{grid}</div>'


def _grid(layout: Layout, dims: list[int]) -> str:
    """The blocks, with the first index of each band above and to the left."""
    assert layout.spec.mesh
    ranks = shares.rank_grid(layout.spec.mesh)
    *upright, across = (blocks.bands(layout.spec, dim) for dim in dims)
    down: list[Band | int] = upright[0] if upright else [Band(range(1), {})]

    def block(*crossing: Band | int) -> str:
        bands = [band for band in crossing if isinstance(band, Band)]
        if len(bands) < len(crossing):
            left_out = next(band for band in crossing if isinstance(band, int))
            return f'<div class="hi-gap" title="{left_out:,} more">&#183;&#183;&#183;</div>'
        holders = blocks.holders(ranks, layout.held, *bands)
        index = [":"] * len(layout.spec.shape)
        for dim, band in zip(dims, bands[-len(dims) :], strict=True):
            index[dim] = f"{band.span.start}:{band.span.stop}"
        label = text.ranks_text(holders)
        if len(label) * len(across) > 48 and len(holders) > 2:
            label = f"{holders[0]}, &#8230;"
        title = f"[{', '.join(index)}] on {_ranks(holders)}"
        return f'<div class="hi-block" style="{_colour(holders[0])}" title="{title}">{label}</div>'

    def tick(band: Band | int, among: list[Band | int]) -> str:
        return _div(
            "hi-tick", str(band.span.start) if isinstance(band, Band) and len(among) > 1 else ""
        )

    items = ["<div></div>", *(tick(column, across) for column in across)]
    for row in down:
        items += [tick(row, down), *(block(row, column) for column in across)]
    style = f"grid-template:auto {_tracks(down)}/auto {_tracks(across)}"
    kind = "hi-matrix" if upright else "hi-vector"
    return f'<div class="hi-grid {kind}" style="{style}">{"".join(items)}</div>'


def _tracks(bands: list[Band | int]) -> str:
    """Sizes in proportion, as far as the labels allow."""
    longest = max(len(band.span) for band in bands if isinstance(band, Band))
    parts = (len(band.span) / longest if isinstance(band, Band) else 0.5 for band in bands)
    return " ".join(f"{max(part, 0.2):.2f}fr" for part in parts)

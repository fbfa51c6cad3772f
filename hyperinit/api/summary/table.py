"""A summary as text. The page for notebooks has the same cells and sentences."""

from __future__ import annotations

from collections.abc import Iterator

from hyperinit.api.summary import text
from hyperinit.api.summary.overview import Concern, Overview, Row
from hyperinit.api.summary.text import counted, size_text
from hyperinit.core.layout.specs import Mesh, Placement, Shard

NUMERIC = ("count", "size", "per rank")

_CONSEQUENCES: dict[Concern, str] = {
    "no recipe": "can be loaded, but materialize will refuse",
    "unwritten": "left at least partly unwritten by the model's code; that part becomes zeros",
    "whole": "computed whole on each rank, one at a time",
}


def as_table(overview: Overview) -> str:
    header = ["", "tensor", *column_titles(overview), "recipe"]
    lines = []
    for row, row_cells in zip(overview.rows, cells(overview), strict=True):
        first, *more = row.names + [f"  = {tie}" for tie in row.ties]
        tags = [f"[{tag}]" for concern in row.concerns if (tag := concern_tag(row, concern))]
        recipe = " ".join([*tags, recipe_text(row)]).strip()
        lines.append(["!" * bool(row.concerns), first, *row_cells, recipe])
        lines += [["", name, *[""] * (len(header) - 2)] for name in more]
    footer = [*totals(overview), *(f"! [{concern}] {note}" for concern, note in notes(overview))]
    blocks = [
        text.printable(f"{overview.title} {meshes_text(overview)}".strip()),
        text.aligned(header, lines, NUMERIC),
        "\n".join(map(text.printable, footer)),
    ]
    return "\n\n".join(filter(None, blocks))


def column_titles(overview: Overview) -> list[str]:
    """The columns between name and recipe. Each mesh axis has one for its placements."""
    size = "per rank" if overview.meshes else "size"
    return ["count", "shape", "dtype", *_axes(overview), "ranks", size]


def cells(overview: Overview) -> Iterator[list[str]]:
    axes = _axes(overview)
    ranks = {mesh: text.ranks_text(mesh.ranks) for mesh in overview.meshes}
    for row in overview.rows:
        spec = row.layout.spec
        placed = dict(zip(spec.mesh.names if spec.mesh else (), spec.placements or (), strict=True))
        yield [
            f"{row.count:,}" if row.count > 1 else "",
            text.shape_text(spec.shape),
            spec.dtype.name,
            *(_placement_text(placed[axis]) if axis in placed else "" for axis in axes),
            (ranks[spec.mesh] if spec.mesh else "all") if len(ranks) > 1 else "",
            size_text(row.most_bytes),
        ]


def _placement_text(placement: Placement) -> str:
    if isinstance(placement, Shard) and placement.segments:
        return f"Shard({placement.dim}, fused)"
    return repr(placement).removesuffix("()")


def _axes(overview: Overview) -> list[str]:
    return list(dict.fromkeys(name for mesh in overview.meshes for name in mesh.names))


def concern_tag(row: Row, concern: Concern) -> str:
    return f"whole {size_text(row.whole_bytes)}" if concern == "whole" else concern


def recipe_text(row: Row) -> str:
    """Empty where a tag says it all."""
    return "" if row.recipe in row.concerns else row.recipe


def meshes_text(overview: Overview) -> str:
    meshes = overview.meshes
    if len(meshes) > 2:
        return f"on {len(meshes)} meshes"
    return f"on {' and '.join(map(_mesh_text, meshes))}" if meshes else ""


def _mesh_text(mesh: Mesh) -> str:
    axes = ", ".join(map("{}={}".format, mesh.names, mesh.shape))
    ranks = "" if isinstance(mesh.ranks, range) else f" of ranks {text.ranks_text(mesh.ranks)}"
    return f"Mesh({axes}){ranks}"


def totals(overview: Overview) -> list[str]:
    rows, held = overview.rows, overview.bytes_per_rank
    parameters = sum(row.count * row.layout.elements for row in rows if row.kind == "parameter")
    buffers = sum(row.count * row.layout.nbytes for row in rows if row.kind != "parameter")
    lines = [
        f"Total: {counted(sum(row.count for row in rows), 'tensor')}, "
        f"{counted(parameters, 'parameter')}, "
        f"{size_text(sum(row.count * row.layout.nbytes for row in rows))}"
        + (f" (buffers: {size_text(buffers)})" if buffers else "")
    ]
    if overview.meshes:
        fullest = max(overview.ranks, key=held.__getitem__)
        emptiest = min(overview.ranks, key=held.__getitem__)
        gap = held[fullest] - held[emptiest]
        others = f"rank {emptiest} holds {size_text(gap)} less" if gap else "all hold the same"
        lines.append(f"Fullest: rank {fullest}, with {size_text(held[fullest])} ({others})")
    return lines


def notes(overview: Overview) -> Iterator[tuple[Concern, str]]:
    for concern, consequence in _CONSEQUENCES.items():
        if rows := [row for row in overview.rows if concern in row.concerns]:
            if concern == "whole":
                largest = max(rows, key=lambda row: row.whole_bytes)
                consequence += (
                    f"; {largest.names[0]} needs {size_text(largest.whole_bytes)} or more"
                )
            yield concern, f"{counted(sum(row.count for row in rows), 'tensor')}: {consequence}."

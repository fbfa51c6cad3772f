"""Counts what each of many ranks asks of a store: ``python -m benchmarks.simulation``.

It is a simulation. The checkpoint is opened and every rank's reads are planned by hyperinit's own
code, in one process, but the files are made up and no value is read or sent.
"""

import argparse
import bisect
import functools
import itertools
import json
import math
import time
from types import SimpleNamespace

import hyperinit
from benchmarks.llamas import LARGE
from hyperinit import Mesh, Shard, TensorSpec
from hyperinit.checkpoint.io.paths import CheckpointPath
from hyperinit.checkpoint.loading.sharing import group, scheduling, stripes
from hyperinit.checkpoint.stored.tensors import recipe_of
from hyperinit.core.filling.loop import Job
from hyperinit.core.layout.specs import held_spans
from hyperinit.core.recipes.joining import cut

_FILE_BYTES = 5e9  # as save_pretrained cut the published files
_BY_COLUMNS = ("o_proj.weight", "down_proj.weight")


class MadeUp(CheckpointPath):
    """A folder, or a file with a real header, on a server that notes each request."""

    def __init__(self, name, files, requests):
        self._name, self._files, self._requests = name, files, requests

    def __str__(self):
        return f"store://{self._name}"

    def is_file(self):
        return self._name in self._files

    def is_folder(self):
        return not self._name

    def names(self):
        return [] if self._name else sorted(self._files)

    @property
    def parent(self):
        return self._child("")

    @property
    def size(self):
        return self._files[self._name][1]

    def _child(self, relative):
        return MadeUp(relative, self._files, self._requests)

    def _read_into(self, offset, buffer):
        self._requests.append(len(buffer))
        buffer[:] = self._files[self._name][0][offset:][: len(buffer)].ljust(len(buffer), b"\0")


def llama_shapes(layers):
    vocabulary, hidden, inner, _, heads, kv_heads = LARGE.values()
    keys = hidden // heads * kv_heads
    layer = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    layer |= {f"self_attn.{n}_proj": (keys if n in "kv" else hidden, hidden) for n in "qkvo"}
    layer |= {f"mlp.{n}_proj": (inner, hidden) for n in ("gate", "up")}
    layer |= {"mlp.down_proj": (hidden, inner)}
    return {
        "model.embed_tokens.weight": (vocabulary, hidden),
        **{f"model.layers.{n}.{k}.weight": v for n in range(layers) for k, v in layer.items()},
        "model.norm.weight": (hidden,),
        "lm_head.weight": (vocabulary, hidden),
    }


def files_for(shapes):
    """Each file's first bytes and its size, in bfloat16."""
    groups, room = [], 0
    for name, shape in shapes.items():
        if (room := room - 2 * math.prod(shape)) < 0:
            groups.append([])
            room = _FILE_BYTES - 2 * math.prod(shape)
        groups[-1].append(name)
    files, index = {}, {}
    for number, names in enumerate(groups, 1):
        header, end = {}, 0
        for name in sorted(names):
            span = [end, end := end + 2 * math.prod(shapes[name])]
            header[name] = {"dtype": "BF16", "shape": shapes[name], "data_offsets": span}
        text = json.dumps(header).encode()
        file = f"model-{number:05}-of-{len(groups):05}.safetensors"
        files[file] = len(text).to_bytes(8, "little") + text, 8 + len(text) + end
        index |= dict.fromkeys(names, file)
    text = json.dumps({"weight_map": index}).encode()
    return files | {"model.safetensors.index.json": (text, len(text))}


# For a rank and the number of ranks: its part and the number of parts, the same for its pipeline
# stage, and whether some matrices are cut by columns.
LAYOUTS = {
    "Replicas": lambda rank, ranks: (0, 1, 0, 1, False),
    "Rows over all ranks": lambda rank, ranks: (rank, ranks, 0, 1, False),
    "Rows over 8, replicated": lambda rank, ranks: (rank % 8, 8, 0, 1, False),
    "Tensor parallel over 8, replicated": lambda rank, ranks: (rank % 8, 8, 0, 1, True),
    "8 pipeline stages, replicated": lambda rank, ranks: (0, 1, rank % 8, 8, False),
}


def work_of_rank(stored, part, parts, stage, stages, columns):
    work, mesh = [], Mesh(shards=parts)
    for number, (name, tensor) in enumerate(stored.items()):
        if number * stages // len(stored) == stage:
            placement = Shard(int(columns and name.endswith(_BY_COLUMNS)))
            spans = held_spans(TensorSpec(tensor.shape, tensor.dtype, mesh, placement), part)
            job = Job(SimpleNamespace(final_dtype=tensor.dtype), cut(recipe_of(tensor), spans))
            work += scheduling.work_of(job)
    return work


def sizes_of(planned):
    return [stop - start for stripe in planned for start, stop in stripe.runs]


def own_requests(work, shared, sent, names):
    """The sizes of the reads of what is not sent: in stripes, or beside a shared part."""
    due, _, unserved = scheduling.schedule(work, shared, names)
    sizes = sizes_of(scheduling.own_stripes(unserved, names))
    for each in itertools.chain(*due.values()):
        runs = sent[names[each.file]]
        for start, stop in each.runs:
            near = runs[max(bisect.bisect(runs, (start,)) - 1, 0) : bisect.bisect(runs, (stop,))]
            edges = [start, *(min(max(edge, start), stop) for run in near for edge in run), stop]
            sizes += filter(None, (b - a for a, b in zip(edges[::2], edges[1::2], strict=True)))
    return sizes


def simulate(work_of, layout, ranks):
    """Each rank's requests without and with sharing, the bytes sent, and seconds to agree."""
    kinds = [layout(rank, ranks) for rank in range(ranks)]
    work = {kind: work_of(*kind) for kind in dict.fromkeys(kinds)}
    runs = {kind: scheduling.runs_by_file(each) for kind, each in work.items()}
    names = {file: scheduling.identity_of(file) for file in {f for r in runs.values() for f in r}}
    said = {
        kind: group.packed(
            {"needs": stripes.stated(zip(map(names.get, each), each.values(), strict=True), ranks)}
        )
        for kind, each in runs.items()
    }
    start = time.process_time()
    shared = stripes.stripes_for([group.unpacked(said[kind])["needs"] for kind in kinds])
    seconds = time.process_time() - start
    sent = {}
    for stripe in shared:
        sent.setdefault(stripe.file, []).extend(stripe.runs)
    sent = {file: stripes.merged(each, 0) for file, each in sent.items()}
    alone = {kind: sizes_of(scheduling.own_stripes(each, names)) for kind, each in work.items()}
    own = {kind: own_requests(each, shared, sent, names) for kind, each in work.items()}
    sharing = [list(own[kind]) for kind in kinds]
    for stripe in shared:
        sharing[stripe.reader] += sizes_of([stripe])
    return [alone[kind] for kind in kinds], sharing, sum(sizes_of(shared)), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 1024])
    parser.add_argument("--layers", type=int, default=LARGE["num_hidden_layers"])
    arguments = parser.parse_args()
    shapes, opening = llama_shapes(arguments.layers), []
    files = files_for(shapes)
    opened = hyperinit.open_checkpoint(MadeUp("model.safetensors.index.json", files, opening))
    work_of = functools.lru_cache(8)(
        functools.partial(work_of_rank, {name: opened[name] for name in shapes})
    )
    total = sum(size for _, size in files.values())
    print(
        f"Simulated: {len(shapes)} tensors, {total / 1e9:.1f} GB in {len(files) - 1} files. "
        f"Each rank also makes {len(opening)} requests for headers. Requests and GB are those of "
        "the rank with the most. Traffic is all ranks' reads, in checkpoints.\n\n"
        "| Layout | Ranks | Requests | GB | Traffic | Shared: requests | GB | Traffic "
        "| GB received | Agreeing, s |\n|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|"
    )
    for title, layout in LAYOUTS.items():
        for ranks in arguments.ranks:
            *ways, received, seconds = simulate(work_of, layout, ranks)
            cells = [title, f"{ranks:,}"]
            for way in ways:
                cells += [f"{max(map(len, way)):,}", f"{max(map(sum, way)) / 1e9:.2f}"]
                cells.append(f"{sum(map(sum, way)) / total:,.2f}")
            print("|", " | ".join([*cells, f"{received / 1e9:.1f}", f"{seconds:.1f}"]), "|")


if __name__ == "__main__":
    main()

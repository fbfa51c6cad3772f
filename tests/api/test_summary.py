import gc
import math
import subprocess
import sys
import tracemalloc
import weakref
from html.parser import HTMLParser

import numpy as np
import pytest

import hyperinit
from hyperinit import Mesh, Partial, Replicate, Shard, ShardPlan, TensorSpec, summary
from hyperinit.api.summary import shares
from hyperinit.core.recipes.indexing import write_index
from hyperinit.plugins import Constant, Draw, Normal, Replay, Sampler, Unknown, Unwritten
from tests import toy
from tests.toy import Model, Tensor


@pytest.fixture(autouse=True)
def _toy(monkeypatch):
    toy.register(monkeypatch)
    monkeypatch.delenv("RANK", raising=False)


def normal(*shape, std=0.02):
    return Draw(shape, "float32", Normal(0, std))


def small():
    embedding = Tensor(write_index(normal(10, 4), 3, 0))
    return Model(
        {
            "embed.weight": embedding,
            **{f"layers.{n}.qkv": normal(12, 4) for n in range(3)},
            "scale": Constant((), "float16", 1),
            "table": Tensor(np.zeros((5, 2), "int64"), kind="buffer"),
            "head.weight": embedding,
        }
    )


def small_plan(**options):
    rules = {
        "head.*": [Shard(0), Shard(0)],
        "*.qkv": [Shard(1), Shard(0, segments=(8, 2, 2))],
        "table": [Replicate(), Shard(0)],
    }
    return ShardPlan(Mesh(dp=2, tp=3), rules, **options)


def real_bytes(model):
    return sum(tensor.array.nbytes for tensor in set(model.tensors.values()))


def on(ranks, names, *placements, rank, size=8):
    """A tensor of float32 as an engine would describe it."""
    spec = TensorSpec([size], "float32", Mesh.from_ranks(ranks, names), placements)
    return Tensor(normal(size), spec=spec, rank=rank)


def test_the_table():
    found = summary(small(), plan=small_plan())
    assert str(found) == repr(found)
    assert str(found).splitlines() == [
        "Model on Mesh(dp=2, tp=3)",
        "",
        "tensor            count  shape    dtype    dp         tp               per rank  recipe",
        "----------------  -----  -------  -------  ---------  ---------------  --------  "
        "--------------------------",
        "embed.weight             [10, 4]  float32  Shard(0)   Shard(0)             32 B  "
        "normal(0, 0.02), row 3 = 0",
        "  = head.weight",
        "layers.{0-2}.qkv      3  [12, 4]  float32  Shard(1)   Shard(0, fused)     120 B  "
        "normal(0, 0.02)",
        "scale                    []       float16  Replicate  Replicate             2 B  ones",
        "table                    [5, 2]   int64    Replicate  Shard(0)             32 B  real",
        "",
        "Total: 6 tensors, 185 parameters, 818 B (buffers: 80 B)",
        "Fullest: rank 0, with 186 B (rank 2 holds 104 B less)",
    ]


def test_each_rank_gets_the_bytes_that_were_promised():
    promised = summary(small(), plan=small_plan()).bytes_per_rank
    assert len(promised) == 6
    for rank in range(6):
        model = hyperinit.materialize(small(), seed=0, plan=small_plan(rank=rank))
        assert real_bytes(model) == promised[rank]
        assert summary(model).bytes_per_rank == promised
        assert summary(model, plan=small_plan(rank=rank)).bytes_per_rank == promised


@pytest.mark.parametrize("rank", ["4", "99"])
def test_the_process_s_own_rank_does_not_matter(monkeypatch, rank):
    expected = summary(small(), plan=small_plan()).bytes_per_rank
    monkeypatch.setenv("RANK", rank)
    assert summary(small(), plan=small_plan()).bytes_per_rank == expected


def test_without_a_mesh_there_is_one_rank():
    assert summary(small()).bytes_per_rank == [real_bytes(hyperinit.materialize(small(), seed=0))]
    assert "rank" not in str(summary(small()))
    assert summary(Model({})).bytes_per_rank == [0]
    assert "0 tensors" in summary(Model({}))._repr_html_()


def test_local_shapes_show_the_global_shape_and_fans():
    fanned = Draw((3, 4), "float32", lambda shape: Normal(0, 1 / shape[1]))
    opaque = Replay((3, 4), "float32", "qr", None, [normal(3, 4)])
    model = Model({"a": write_index(fanned, 1, 0), "b": np.zeros((3, 4), "int8"), "c": opaque})
    found = summary(model, plan=ShardPlan(Mesh(tp=2), {"*": Shard(1)}, local=True))
    a, _, c = str(found).splitlines()[4:7]
    assert found.bytes_per_rank == [48 + 12 + 48] * 2
    assert "[3, 8]" in a
    assert a.endswith("normal(0, 0.125), row 1 = 0")
    assert c.endswith("[no recipe]")


def test_pipeline_stages_count_on_their_own_ranks():
    model = Model(
        {
            "everywhere": on(
                [[0, 1], [2, 3]], ["pp", "tp"], Replicate(), Partial(), rank=0, size=1
            ),
            "layers.0": on([0, 1], ["tp"], Shard(0), rank=0),
            "layers.1": on([3, 2], ["tp"], Shard(0), rank=0, size=5),
            "plain": np.zeros(100, "int8"),
        }
    )
    assert summary(model).bytes_per_rank == [120, 120, 112, 116]
    assert [line.split()[4] for line in str(summary(model)).splitlines()[5:7]] == ["0-1", "2-3"]


def test_a_slice_of_a_larger_mesh_stands_for_the_other_slices_too():
    both = on([[0, 1], [2, 3]], ["dp", "tp"], Shard(0), Shard(0), rank=1)
    model = Model({"weight": both, "norm": on([1, 3], ["dp"], Shard(0), rank=1, size=3)})
    assert summary(model).bytes_per_rank == [16, 16, 12, 12]


@pytest.mark.parametrize(("rank", "expected"), [(2, [0, 0, 16, 16]), (4, [0, 0, 16, 16, 0])])
def test_ranks_outside_the_only_mesh_hold_none_of_it(rank, expected):
    found = summary(Model({"w": on([2, 3], ["tp"], Shard(0), rank=rank)}))
    assert found.bytes_per_rank == expected
    assert "rank 2, with 16 B (all hold the same)" in str(found)


def test_layers_that_differ_keep_their_rows_unless_all_do():
    def rows(stds):
        model = Model({f"{n}.w": normal(2, std=std) for n, std in enumerate(stds)})
        return [" ".join(line.split()) for line in str(summary(model)).splitlines()[4:-2]]

    assert rows([1, 1, 2, 1]) == [
        "{0-1,3}.w 3 [2] float32 24 B normal(0, 1)",
        "2.w [2] float32 8 B normal(0, 2)",
    ]
    assert rows([4, 3, 2, 1]) == ["{0-3}.w 4 [2] float32 32 B normal(0, 1..4)"]


def test_what_needs_care_stands_out():
    model = Model(
        {
            "fine": normal(2),
            "corner": Draw((512, 512), "float32", Sampler("orthogonal", None)).window(
                (range(2), range(2))
            ),
            "gate": write_index(Unwritten((4,), "float32"), 0, 1),
            "foreign": Unknown((2,), "float32", "was built elsewhere."),
        }
    )
    marked = [line for line in str(summary(model)).splitlines() if line.startswith("!")]
    assert [line.rpartition("  ")[2] for line in marked[:3]] == [
        "[whole 1 MiB] orthogonal",
        "[unwritten] unwritten, [0] = 1",
        "[no recipe]",
    ]
    assert len(marked) == 6
    assert "corner needs 1 MiB" in marked[-1]
    assert summary(model)._repr_html_().count('<span class="hi-tag') == 6


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_draws_who_holds_what():
    plan = ShardPlan(Mesh(dp=2, tp=4), {"*": [Replicate(), Shard(0)]})
    page = Page(summary(Model({"w": normal(5, 2)}), plan=plan)._repr_html_())
    assert [each["title"] for _, each in page.elements if each.get("class") == "hi-block"] == [
        "[0:2, 0:2] on ranks 0, 4",
        "[2:4, 0:2] on ranks 1, 5",
        "[4:5, 0:2] on ranks 2, 6",
    ]


def test_hostile_names_stay_text():
    name = '"><script>alert(1)</script><img src=x>[red]&amp;\x1b[2J\r\n\u202e\ud800é'
    shown = name.partition("\x1b")[0] + r"\x1b[2J\r\n\u202e\ud800é"
    tensor = Tensor(Draw((4, 4), "float32", Sampler(name, None)))
    model = type(name[:-2], (Model,), {})({name: tensor, f"tied{name}": tensor})
    found = summary(model, plan=ShardPlan(Mesh(**{name: 2}), {"*": Shard(0)}))
    assert str(found).replace("\n", "").isprintable()
    page = Page(found._repr_html_())
    assert "".join(page.texts).count(shown) == str(found).count(shown) + 1 == 7
    tags = {"div", "style", "b", "span", "table", "thead", "tbody", "tr", "th", "td"}
    assert {tag for tag, _ in page.elements} == tags
    assert {key for _, each in page.elements for key in each} == {"class", "style", "title"}
    assert not any(word in found._repr_html_() for word in ("url(", "@import", "http"))


def test_a_large_model_on_a_large_mesh_costs_work_per_layout(monkeypatch):
    shapes = {"q": (8192, 8192), "kv": (2048, 8192), "up": (57344, 8192), "down": (8192, 28672)}
    model = Model({f"{n}.{k}": normal(*shape) for n in range(80) for k, shape in shapes.items()})
    plan = ShardPlan(Mesh(dp=2048, tp=8), {"*": [Shard(0), Shard(0)]})
    calls, held_bytes = [], shares.held_bytes
    monkeypatch.setattr(shares, "held_bytes", lambda spec: calls.append(spec) or held_bytes(spec))
    tracemalloc.start()
    try:
        found = summary(model, plan=plan)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    assert len(calls) == len(shapes)
    assert len(found.bytes_per_rank) == 16384
    assert sum(found.bytes_per_rank) == 80 * 4 * sum(map(math.prod, shapes.values()))
    assert len(found._repr_html_()) < 30_000


def test_it_neither_fills_nor_keeps_the_model():
    model = small()
    found, tensor = summary(model), weakref.ref(model.tensors["scale"])
    assert model["scale"] is None
    del model
    gc.collect()
    assert tensor() is None
    assert "scale" in str(found)


def test_wrong_arguments():
    with pytest.raises(TypeError, match="Expected a model"):
        summary({})
    with pytest.raises(TypeError, match="plan must be"):
        summary(small(), plan={"*": Shard(0)})


def test_importing_it_loads_none_of_the_rendering():
    code = "import sys; from hyperinit import summary; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "hyperinit.api.summary" in modules
    assert not [name for name in modules if name.startswith(("rich", "hyperinit.api.summary."))]

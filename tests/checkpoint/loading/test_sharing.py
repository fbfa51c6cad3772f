"""`share=True`, with threads as the ranks. `test_sharing_ranks` has real processes."""

import json
import os
import shutil
import tarfile
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from hyperinit import (
    HyperinitError,
    Mesh,
    Shard,
    ShardPlan,
    concat,
    load,
    materialize,
    open_checkpoint,
)
from hyperinit.checkpoint.io.paths import LocalPath
from hyperinit.checkpoint.loading.sharing import scheduling, streaming, stripes
from hyperinit.plugins import Backend, Replay
from tests.checkpoint.loading.toys import assert_holds, drawn, is_untouched, model_for, numbers
from tests.toy import Model, ToyBackend

pytestmark = pytest.mark.usefixtures("_toy")

WEIGHTS = {f"layers.{n}.weight": numbers(512, 1024, start=n) for n in range(6)}
WEIGHTS |= {"embed": numbers(3001, 1024, start=7), "norm": numbers(1024)}
BYTES = sum(each.nbytes for each in WEIGHTS.values())
own = threading.local()


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    save_file(WEIGHTS, file := tmp_path_factory.mktemp("shared") / "model.safetensors")
    return file


@pytest.fixture
def on_ranks(monkeypatch):
    """Runs a function of the rank on each, and gives what each returns or raises."""

    def swap(value):
        own.slots[own.rank] = value
        own.barrier.wait(60)
        values = list(own.slots)
        own.barrier.wait(60)
        return values

    def broadcast(self, message, sender):
        sent = swap((sender, message.tobytes()))
        assert {(each, len(data)) for each, data in sent} == {(sender, len(message))}
        message[...] = np.frombuffer(sent[sender][1], np.uint8)

    monkeypatch.setattr(ToyBackend, "rank", lambda self: getattr(own, "rank", 0))
    monkeypatch.setattr(ToyBackend, "_all_gather", lambda self, data: swap(data))
    monkeypatch.setattr(ToyBackend, "_broadcast", broadcast)

    def run(function, count=4):
        shared = {"slots": [None] * count, "barrier": threading.Barrier(count)}

        def as_rank(rank):
            vars(own).update(shared, rank=rank)
            return function(rank)

        with ThreadPoolExecutor(count) as pool:
            futures = [pool.submit(as_rank, rank) for rank in range(count)]
            return [each.exception() or each.result() for each in futures]

    return run


def stage(rank):
    return {k: v for k, v in WEIGHTS.items() if "layers" not in k or int(k[7]) % 2 == rank % 2}


LAYOUTS = {
    "replicas": lambda rank: (WEIGHTS, None),
    "rows": lambda rank: (WEIGHTS, ShardPlan(Mesh(a=4), {"*": Shard(0)}, rank)),
    "columns": lambda rank: (WEIGHTS, ShardPlan(Mesh(a=4), {"*": Shard(-1)}, rank)),
    "hybrid": lambda rank: (WEIGHTS, ShardPlan(Mesh(a=2), {"*": Shard(0)}, rank // 2)),
    "stages": lambda rank: (stage(rank), None),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("way", ["load", "defer", "in place"])
def test_each_byte_is_read_once_and_the_bits_are_a_plain_loads(on_ranks, file, layout, way):
    def run(rank):
        weights, plan = LAYOUTS[layout](rank)
        options = {"plan": plan, "dtype": "bfloat16", "unexpected": "ignore"}
        load(plain := model_for(weights), file, **options)
        model, read = model_for(weights), None
        if way == "defer":
            load(model, file, defer=True, **options)
            materialize(model, plan=plan, share=True)
        else:
            if way == "in place":
                materialize(model, seed=0, plan=plan, dtype="bfloat16")
            read = load(model, file, share=True, **options).bytes_read
        assert_holds(model, {name: plain[name] for name in weights})
        return read

    reads = on_ranks(run)
    if way == "defer":
        assert reads == [None] * 4
    else:
        assert sum(reads) == pytest.approx(BYTES, rel=0.01)
        assert max(reads) < BYTES / 3


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)
@given(st.data())
def test_any_arrangement_with_tiny_stripes_and_windows(on_ranks, tmp_path, monkeypatch, data):
    sizes = {
        scheduling: ["WINDOW_BYTES", "_BATCH_BYTES", "STRIPE_BYTES", "_SMALL_NEED", "_LONG_READ"],
        stripes: ["_SMALLEST_STRIPE", "STRIPE_BYTES"],
    }
    for module, names in sizes.items():
        for name in names:
            monkeypatch.setattr(module, name, data.draw(st.integers(16, 400), label=name))
    tensors = {"a": numbers(9, 8), "b": numbers(8, 5, dtype="float16"), "q_scale": numbers(6, 1)}
    save_file({**tensors, "q": numbers(6, 4, dtype=ml_dtypes.float8_e4m3fn)}, tmp_path / "one")
    save_file(tensors, tmp_path / "two")
    layouts = data.draw(
        st.lists(st.tuples(st.integers(0, 1), st.integers(0, 2)), min_size=3, max_size=3)
    )
    monkeypatch.setattr(streaming, "are_cached", lambda *_: own.is_warm)
    in_place, share = data.draw(st.booleans()), data.draw(st.booleans())

    def run(rank):
        one, two = open_checkpoint(tmp_path / "one"), open_checkpoint(tmp_path / "two")
        stored = {
            "joined": concat([one["a"], two["b"].T], 0),
            "mixed": one["a"].T.reshape(6, 12)[:, ::2],
            "scaled": one["q"],
        }
        shapes = {name: numbers(*each.shape) for name, each in stored.items()}
        dim, part = layouts[rank]
        plan = ShardPlan(Mesh(a=3), {"*": Shard(dim)}, part)
        own.is_warm = True
        load(plain := model_for(shapes), stored, plan=plan)
        own.is_warm = False
        model = materialize(model_for(shapes), seed=0, plan=plan) if in_place else model_for(shapes)
        load(model, stored, plan=plan, share=share)
        assert_holds(model, {name: plain[name] for name in stored})

    assert on_ranks(run, 3) == [None] * 3


def test_a_deferred_ties_copies_are_compared_from_shared_bytes(on_ranks, tmp_path, monkeypatch):
    table, file = numbers(512, 1024), tmp_path / "tied.safetensors"
    save_file({"a": table, "b": table}, file)
    reads, read_into = [], LocalPath._read_into

    def counted(path, offset, buffer):
        reads.append(buffer.nbytes)
        read_into(path, offset, buffer)

    def run(rank):
        load(model := Model(dict.fromkeys("ab", drawn(512, 1024))), file, defer=True)
        assert_holds(materialize(model, share=True), {"a": table})

    monkeypatch.setattr(LocalPath, "_read_into", counted)
    assert on_ranks(run) == [None] * 4
    assert sum(reads) < 1.2 * file.stat().st_size


def test_what_is_computed_whole_shares_its_input(on_ranks, file, monkeypatch):
    sizes, read_into = [], LocalPath._read_into

    def counted(self, offset, buffer):
        sizes.append(len(buffer))
        read_into(self, offset, buffer)

    def run(rank):
        load(base := model_for(WEIGHTS), file, defer=True)
        embed = base.tensors["embed"].recipe
        sums = Replay((3001,), "float32", "sum", lambda whole: whole.sum(1), [embed])
        model = materialize(Model({"embed": embed, "sums": sums}), share=True)
        assert_holds(model, {"embed": WEIGHTS["embed"], "sums": WEIGHTS["embed"].sum(1)})

    monkeypatch.setattr(LocalPath, "_read_into", counted)
    assert on_ranks(run) == [None] * 4
    assert sum(sizes) < 1.1 * WEIGHTS["embed"].nbytes


def test_ranks_with_other_files_or_nothing_to_read_get_their_own(on_ranks, file, tmp_path):
    other = {name: -each for name, each in WEIGHTS.items()}
    save_file(other, tmp_path / file.name)

    def run(rank):
        if rank == 3:
            materialize(Model(WEIGHTS), share=True)
            return
        load(model := model_for(WEIGHTS), file if rank else tmp_path, share=True)
        assert_holds(model, WEIGHTS if rank else other)

    assert on_ranks(run) == [None] * 4


def test_two_versions_of_one_path_are_not_mixed(on_ranks, file, tmp_path):
    shutil.copy(file, path := tmp_path / file.name)
    old = scheduling.identity_of(LocalPath(str(path)))
    assert old == scheduling.identity_of(LocalPath(str(path)))
    before = path.stat()
    save_file({**WEIGHTS, "norm": -WEIGHTS["norm"]}, path)  # the same size and first bytes
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as cp -p or tar would
    assert old != scheduling.identity_of(LocalPath(str(path)))


def test_files_of_one_name_in_two_archives_are_not_mixed(on_ranks, tmp_path):
    weights = [{"a": numbers(4096), "b": numbers(8, start=rank)} for rank in range(2)]
    for rank, each in enumerate(weights):
        save_file(each, path := tmp_path / "model.safetensors")
        os.utime(path, (0, 0))
        with tarfile.open(tmp_path / f"{rank}.tar", "w") as archive:
            archive.add(path, path.name)

    def run(rank):
        model = model_for(weights[rank])
        load(model, f"tar://model.safetensors::{tmp_path}/{rank}.tar", share=True)
        assert_holds(model, weights[rank])

    assert on_ranks(run, 2) == [None] * 2


def test_a_refusal_on_one_rank_is_raised_on_all_before_anything_is_written(on_ranks, file):
    models = [model_for({**WEIGHTS, **({"new": numbers(2)} if n == 2 else {})}) for n in range(4)]
    errors = on_ranks(lambda rank: load(models[rank], file, share=True))
    assert len(set(map(type, errors))) == 1
    assert all("lacks 'new'" in str(each) for each in errors)
    assert [str(each).startswith("Rank 2 failed") for each in errors] == [True, True, False, True]
    assert all(map(is_untouched, models))


@pytest.mark.parametrize("step", ["_read", "_start", "_count"])
@pytest.mark.parametrize("call", [1, 3])
def test_a_failure_midway_is_raised_on_all(on_ranks, file, monkeypatch, step, call):
    original, calls = getattr(streaming._Stream, step), []

    def failing(self, *arguments):
        if rank_of[self] == 1 and len(calls.append(None) or calls) == call:
            raise ZeroDivisionError("Out of luck.")
        return original(self, *arguments)

    def begin(self, *arguments):
        rank_of[self] = own.rank
        run(self, *arguments)

    rank_of, run = {}, streaming._Stream.run
    monkeypatch.setattr(streaming._Stream, "run", begin)
    monkeypatch.setattr(streaming._Stream, step, failing)
    models = [model_for(WEIGHTS) for _ in range(4)]
    errors = on_ranks(lambda rank: load(models[rank], file, share=True))
    assert isinstance(errors.pop(1), ZeroDivisionError)
    assert {str(each) for each in errors} == {"Rank 1 failed. ZeroDivisionError: Out of luck."}
    for model in models:
        assert_holds(model, {k: v for k, v in WEIGHTS.items() if model[k] is not None})


def test_a_broadcast_that_returns_without_its_bytes(on_ranks, file, monkeypatch):
    monkeypatch.setattr(ToyBackend, "_broadcast", lambda self, message, sender: None)
    models = [model_for(WEIGHTS) for _ in range(4)]
    for error in on_ranks(lambda rank: load(models[rank], file, share=True)):
        assert "did not arrive" in str(error)
    assert all(model[name] is None for model in models for name in WEIGHTS if name != "norm")


@pytest.mark.backend("torch")
def test_checksums_are_compared_as_in_a_plain_load(on_ranks, tmp_path):
    import torch

    torch.save({"a": torch.tensor(values := numbers(64))}, path := tmp_path / "model.pt")
    path.write_bytes(path.read_bytes().replace(values.tobytes(), (-values).tobytes()))
    for error in on_ranks(lambda rank: load(model_for({"a": values}), path, share=True)):
        assert "checksum" in str(error)


def test_staging_stays_bounded(on_ranks, tmp_path):
    """The shards are left out of the count, and so are the 64 MiB that real tensors may add."""
    shape, size = (1 << 14, 1 << 13), 512 << 20
    header = json.dumps({"a": {"dtype": "F32", "shape": shape, "data_offsets": (0, size)}})
    (path := tmp_path / "sparse").write_bytes(len(header).to_bytes(8, "little") + header.encode())
    os.truncate(path, path.stat().st_size + size)

    def run(rank):
        model = model_for({"a": np.broadcast_to(np.float32(0), shape)})
        plan = ShardPlan(Mesh(a=64), {"*": Shard(1)}, rank)
        return load(model, path, plan=plan, share=True).bytes_read

    tracemalloc.start()
    try:
        assert sum(on_ranks(run, 2)) == pytest.approx(size, rel=0.01)
        assert tracemalloc.get_traced_memory()[1] < 2 * (192 << 20)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("ranks", "is_shared"), [(8, True), (1024, False)])
def test_short_rows_are_not_sent_to_a_great_many_ranks(ranks, is_shared):
    row = 100_000
    needs = [{"file": np.array([(rank * row, (rank + 1) * row)])} for rank in range(ranks)]
    assert sum(each.size for each in stripes.stripes_for(needs)) == is_shared * ranks * row


def test_a_backend_that_cannot_broadcast_is_refused(on_ranks, file, monkeypatch):
    monkeypatch.setattr(ToyBackend, "_broadcast", Backend._broadcast)
    for error in on_ranks(lambda rank: load(model_for(WEIGHTS), file, share=True)):
        assert "ToyBackend cannot broadcast" in str(error)


def test_alone_it_is_a_plain_load(file):
    model = model_for(WEIGHTS)
    assert load(model, file, share=True).bytes_read == BYTES
    assert_holds(model, WEIGHTS)
    for option in ("defer", "mmap"):
        with pytest.raises(HyperinitError, match="share="):
            load(model_for(WEIGHTS), file, share=True, **{option: True})


runs = st.lists(st.tuples(st.integers(0, 60), st.integers(1, 40)), max_size=4)


@given(st.lists(st.dictionaries(st.sampled_from("ab"), runs.filter(bool)), min_size=2, max_size=4))
def test_stripes_cover_what_two_ranks_need_once_and_in_order(everyones):
    unit = 1 << 19
    needs = [
        stripes.stated(
            [(f, [(a * unit, (a + n) * unit) for a, n in r]) for f, r in each.items()],
            stripes._STATED_RUNS // 2,
        )
        for each in everyones
    ]
    planned = stripes.stripes_for([{f: np.array(r) for f, r in each.items()} for each in needs])
    assert all(each.file in needs[each.reader] for each in planned)
    assert all(each.size <= stripes.STRIPE_BYTES for each in planned)
    for file in "ab":
        sent = [run for each in planned if each.file == file for run in each.runs]
        edges = [edge for run in sent for edge in run]
        assert edges == sorted(edges)
        for at in range(100):
            users = sum(any(a <= at < a + n for a, n in each.get(file, ())) for each in everyones)
            assert users < 2 or any(start <= at * unit < stop for start, stop in sent)


def test_a_training_state_shares_too(on_ranks, file):
    def run(rank):
        state = {name: np.zeros_like(each) for name, each in WEIGHTS.items()}
        read = load(state, file, share=True).bytes_read
        assert_holds(state, WEIGHTS)
        return read

    assert sum(on_ranks(run)) == pytest.approx(BYTES, rel=0.01)

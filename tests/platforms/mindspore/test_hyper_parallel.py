"""hyper-parallel is on no package index, so all but the first test act out what it does."""

import importlib.util
from types import SimpleNamespace

import numpy as np
import pytest
from mindspore import Parameter, Tensor, ops
from mindspore.nn.utils import no_init_parameters

import hyperinit
from hyperinit.platforms.mindspore import init_parameters
from tests.platforms.mindspore import hyper_parallel_ranks
from tests.platforms.mindspore.cluster import run_cluster
from tests.platforms.mindspore.models import assert_same, deferred, holding, layer, materialized

SHAPE = (16, 8)


@pytest.mark.skipif(not importlib.util.find_spec("hyper_parallel"), reason="It is not installed.")
def test_the_engine_itself_on_four_ranks():
    run_cluster(hyper_parallel_ranks.__file__, 4)


class RowParts(Tensor):
    """A DTensor whose rows are split along the second axis of a 2 x 2 mesh."""

    layout = SimpleNamespace(mesh_shape=(2, 2), tensor_map=(0, -1))
    device = "CPU"
    local_shape = property(lambda self: self.part.shape)
    shape = property(lambda self: (2 * self.part.shape[0], *self.part.shape[1:]))
    has_init = property(lambda self: self.part.has_init)

    def __new__(cls, source):
        part = getattr(source, "part", source)
        made = Tensor._make_subclass(cls, part)
        made.part = part
        return made

    def __init__(self, source):
        pass

    def __fallback__(self, *call):
        raise AssertionError("Operators on a DTensor communicate.")

    def to_local(self):
        return self.part


def split_rows(cell):
    """What shard_module does to a parameter that has an initialiser."""
    pending = cell.weight.init_mode
    pending.shape = [pending.shape[0] // 2, *pending.shape[1:]]
    cell._params["weight"] = Parameter(RowParts(pending), name="weight")
    return cell


def take_block(cell, index, count):
    """What hsdp does to one."""
    weight = cell.weight
    for tensor in [weight.part] if isinstance(weight, RowParts) else [weight, weight.init_mode]:
        tensor.shape = [tensor.shape[0] // count, *tensor.shape[1:]]
    weight.hsdp_init_index, weight.hsdp_effective_shard_size = index, count
    return cell


def part(cell):
    return getattr(cell.weight, "part", cell.weight).asnumpy()


def natively(*args):
    with no_init_parameters():
        return layer(*args)


@pytest.fixture(autouse=True)
def _last_rank(monkeypatch):
    monkeypatch.setenv("RANK_ID", "3")


@pytest.mark.parametrize("build", [lambda *args: deferred(layer, *args), natively])
@pytest.mark.parametrize(
    ("shard", "rows"),
    [
        (split_rows, slice(8, 16)),
        (lambda cell: take_block(cell, 2, 4), slice(8, 12)),
        (lambda cell: take_block(split_rows(cell), 3, 2), slice(12, 16)),
    ],
    ids=["shard_module", "hsdp", "both"],
)
def test_a_rank_gets_its_rows(build, shard, rows):
    cell = init_parameters(shard(build("he_normal", SHAPE)), seed=0)
    assert_same(part(cell), materialized(deferred(layer, "he_normal", SHAPE))["weight"][rows])
    assert hyperinit.spec_of(cell.weight).shape == SHAPE

    stored = np.arange(128, dtype=np.float32).reshape(SHAPE)
    later = shard(build("he_normal", SHAPE))
    hyperinit.load(later, {"weight": stored}, defer=True)
    hyperinit.load(cell, {"weight": stored})
    for each in (cell, hyperinit.materialize(later)):
        assert_same(part(each), stored[rows])


@pytest.mark.parametrize("init", ["xavier_normal", "orthogonal", "identity"])
def test_a_block_that_knows_only_its_own_shape_warns_unless_it_is_loaded(init):
    with pytest.warns(hyperinit.HyperinitWarning, match="its own shape"):
        init_parameters(take_block(natively(init, SHAPE), 2, 4), seed=0)
    hyperinit.load(take_block(natively(init, SHAPE), 2, 4), {"weight": np.ones(SHAPE, "f")})
    advised = init_parameters(take_block(deferred(layer, init, SHAPE), 2, 4), seed=0)
    assert_same(part(advised), materialized(deferred(layer, init, SHAPE))["weight"][8:12])


def test_a_filled_block_also_loads_from_the_file_that_its_rank_saved():
    cell = init_parameters(take_block(deferred(layer, "normal", SHAPE), 2, 4), seed=0)
    own = np.arange(32, dtype=np.float32).reshape(4, 8)
    hyperinit.load(cell, {"weight": own})
    assert_same(part(cell), own)


def test_a_resized_parameter_tells_the_number_of_blocks_and_keeps_the_global_fans():
    cell = deferred(layer, "xavier_normal", SHAPE)
    cell.weight.shape, cell.weight.hsdp_init_index = [8, 8], 1
    cell.weight.data = cell.weight.data.astype(cell.weight.dtype)
    expected = materialized(deferred(layer, "xavier_normal", SHAPE))["weight"][8:]
    assert_same(materialized(cell)["weight"], expected)


@pytest.mark.parametrize("make", [lambda: ops.randn(8, 8), lambda: ops.randn(SHAPE)[8:] * 1])
def test_a_local_tensor_may_be_drawn_alone_or_cut_from_the_whole(make):
    cell = deferred(lambda: holding(weight=Parameter(RowParts(make()))))
    whole = deferred(lambda: holding(weight=Parameter(ops.randn(SHAPE))))
    assert_same(part(init_parameters(cell, seed=0)), materialized(whole)["weight"][8:])


def test_rows_that_the_engine_would_drop_are_refused():
    with pytest.raises(hyperinit.HyperinitError, match=r"'weight'.*\(7, 4\).*evenly"):
        init_parameters(split_rows(deferred(layer, "normal", (7, 4))))

import copy
import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import mindspore
import numpy as np
import pytest
from mindspore import Parameter, ParameterTuple, Tensor, mint, nn, ops
from mindspore.common.initializer import initializer

import hyperinit
from hyperinit import Mesh, Shard, ShardPlan
from hyperinit.core.recipes.base import walk
from hyperinit.core.recipes.kinds import Values
from hyperinit.platforms.mindspore.records import pending_recipe
from tests.platforms.mindspore.models import (
    assert_same,
    deferred,
    deferring,
    holding,
    layer,
    materialized,
    refused,
    weights,
)

INPUTS = np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4)
HUGE = 1 << 22

converts_cells = pytest.mark.skipif(not hasattr(nn.Cell, "to"), reason="It is new in 2.10.")


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    """A compilation that fails leaves a report in the working folder."""
    monkeypatch.chdir(tmp_path)


def compiled_call(cell, *inputs):
    @mindspore.jit
    def call(x, *rest):
        return cell(x.mul(2) - x, *rest)

    return call(*inputs)


def rows_of(rank, ranks=2):
    return ShardPlan(Mesh(tp=ranks), {"*": Shard(0)}, rank)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Dense(HUGE, HUGE),
        lambda: nn.Dense(HUGE, HUGE, dtype=mindspore.bfloat16),
        lambda: nn.Embedding(HUGE, HUGE, padding_idx=0),
        lambda: nn.Embedding(HUGE, HUGE, False, "zeros", mindspore.float32, 3),
        lambda: mint.nn.Embedding(HUGE, HUGE, padding_idx=-1),
        lambda: nn.LSTM(HUGE, HUGE, 2, bidirectional=True),
        lambda: nn.GRU(HUGE, HUGE),
        lambda: nn.LSTMCell(HUGE, HUGE),
        lambda: nn.Transformer(HUGE, 2, 2, 2, HUGE),
        lambda: mint.nn.LayerNorm(8),
        lambda: holding(weight=Parameter(ops.randn(HUGE, HUGE) * 0.02)),
    ],
)
def test_layers_that_allocate_under_no_init_parameters_hold_no_memory(build):
    for parameter in copy.deepcopy(deferred(build)).get_parameters():
        parameter.data = parameter.to(mindspore.float16)
        assert parameter.has_init
        assert not parameter.data_ptr()
        assert not any(isinstance(source, Values) for source in walk(pending_recipe(parameter)))


@pytest.mark.parametrize("kind", [nn.Embedding, mint.nn.Embedding])
def test_only_the_padding_row_is_zero(kind):
    shards = [materialized(deferred(kind, 10, 4, padding_idx=7), plan=rows_of(r)) for r in (0, 1)]
    (first,), (second,) = (shard.values() for shard in shards)
    assert first.all()
    assert second.any(axis=1).tolist() == [True, True, False, True, True]
    (whole,) = materialized(deferred(kind, 10, 4, padding_idx=7)).values()
    assert_same(np.concatenate([first, second]), whole)


@pytest.mark.parametrize("row", [-1, 10, 1.0])
def test_a_bad_padding_row_is_refused_as_usual(row):
    with pytest.raises((ValueError, TypeError), match="padding_idx"):
        deferred(nn.Embedding, 10, 4, padding_idx=row)


def test_the_tensor_that_a_parameter_was_made_from_shares_its_memory():
    with deferring():
        cell = holding(start=initializer("normal", (6, 4)), table=nn.Embedding(6, 4))
        cell.weight = Parameter(cell.start)
        cell.table.embedding_table.set_data(initializer("ones", (6, 4)))
    cell = hyperinit.materialize(copy.deepcopy(cell), seed=0, plan=rows_of(1))
    assert cell.start.shape == cell.table.init_tensor.shape == (3, 4)
    assert cell.start.data_ptr() == cell.weight.data_ptr()
    assert cell.table.init_tensor.data_ptr() == cell.table.embedding_table.data_ptr()


def test_parameters_made_from_one_tensor_start_equal():
    with deferring():
        start = initializer("normal", (6, 4))
        cell = holding(first=Parameter(start), second=Parameter(start))
    assert_same(*materialized(cell).values())


def test_a_constructor_can_read_values():
    with deferring():
        steps = ops.linspace(0, 0.3, 4)
        read = [step.item() for step in steps], steps.tolist()
        slope = nn.PReLU(w=0.5).w
        assert (slope.item(), slope.tolist(), slope.sum().item()) == (0.5, [0.5], 0.5)
    np.testing.assert_allclose(read, [[0, 0.1, 0.2, 0.3]] * 2, rtol=1e-6)
    assert slope.has_init


def test_other_tensors_are_real_unless_they_depend_on_a_draw():
    with deferring():
        table = initializer("ones", (3,)).init_data() * 2
        cell = layer()
        cell.noise, cell.doubled = [ops.randn(4)], {"w": cell.weight * 2}
    assert type(table) is Tensor
    assert table.asnumpy().tolist() == [2, 2, 2]
    hyperinit.materialize(cell, seed=0)
    assert cell.noise[0].asnumpy().all()
    assert_same(cell.doubled["w"].asnumpy(), cell.weight.asnumpy() * 2)


def test_parameters_and_layers_in_plain_lists_are_filled():
    with deferring():
        cell = holding(loose=[layer().weight], layers=[layer(), layer()], child=layer())
        cell.packed = ParameterTuple([Parameter(initializer("normal", 4), name="packed0")])
        cell.layers[0].parent = [cell]
    hyperinit.materialize(cell, seed=0)
    tensors = [cell.loose[0], cell.packed[0], *(each.weight for each in cell.layers)]
    assert len({tensor.asnumpy().flat[0] for tensor in tensors}) == 4


@pytest.mark.parametrize(
    "value", [3, 0.5, [1.0, 2.0], np.arange(4), np.array([True, False]), np.zeros((0, 2), "f")]
)
def test_parameters_from_plain_values(value):
    def build():
        return holding(weight=Parameter(value, requires_grad=False))

    cell = deferred(build)
    assert cell.weight.has_init
    assert_same(materialized(cell), weights(build()))
    assert not cell.weight.requires_grad


def test_values_from_numpys_generator_are_kept_with_a_warning():
    with pytest.warns(hyperinit.HyperinitWarning, match="NumPy's generator"), deferring():  # noqa: PT031
        values = np.random.rand(3, 2)
        cell = holding(weight=Parameter(Tensor(values)))
    assert_same(materialized(cell)["weight"], values)


def test_a_random_operator_that_is_not_recorded_draws_a_warning():
    with pytest.warns(hyperinit.HyperinitWarning, match="RandpermV2"), deferring():
        order = ops.randperm(5)
    assert sorted(order.tolist()) == list(range(5))


class Tagged(Parameter, Tensor):
    """``Parameter.__new__`` ignores its class, so a subclass has to put it back."""

    def __new__(cls, *args, **kwargs):
        parameter = Parameter.__new__(Parameter, *args, **kwargs)
        parameter.__class__ = cls
        return parameter


def test_a_parameter_subclass_survives():
    with deferring():
        cell = holding(weight=Tagged(initializer("normal", (6, 4))))
        cell.weight.tag = "x"
    twin = copy.deepcopy(cell)
    assert isinstance(cell.weight, Tagged)
    assert_same(materialized(cell), materialized(deferred(layer)))
    assert (type(cell.weight), cell.weight.tag, twin.weight.tag) == (Tagged, "x", "x")


class Marked(Tensor):
    def __new__(cls, data):
        return Tensor._make_subclass(cls, data)

    def __init__(self, data):
        pass


def test_a_parameter_of_a_tensor_subclass_survives():
    def build():
        return holding(weight=Parameter(Marked(Tensor(INPUTS))))

    cell = deferred(build)
    assert cell.weight.has_init
    assert_same(materialized(cell)["weight"], INPUTS)
    assert type(cell.weight) is type(build().weight)


def test_copied_running_statistics_stay_real_and_keep_their_dtype():
    with deferring():
        norm = copy.deepcopy(nn.BatchNorm1d(4))
    assert norm.moving_variance.tolist() == [1] * 4
    hyperinit.materialize(norm, dtype=mindspore.float16)
    assert (norm.gamma.dtype, norm.moving_mean.dtype) == (mindspore.float16, mindspore.float32)


def test_updating_running_statistics_in_a_block_is_refused():
    with deferring(), pytest.raises(hyperinit.HyperinitError, match="BatchNorm"):
        nn.BatchNorm1d(4).set_train()(Tensor(INPUTS))


def test_a_gradient_hook_survives():
    dense = deferred(nn.Dense, 4, 3)
    dense.bias.register_hook(lambda gradient: gradient * 10)
    hyperinit.materialize(dense, seed=0)
    (gradient,) = mindspore.grad(dense, None, [dense.bias])(Tensor(INPUTS))
    assert gradient.asnumpy().tolist() == [20] * 3


def test_a_buffer_that_is_registered_twice_stays_tied_and_its_source_real():
    table = Tensor([1.0, 2.0])
    with deferring(include_buffers=True):
        cell = nn.Cell()
        cell.register_buffer("first", table)
        cell.register_buffer("second", table, persistent=False)
    assert cell.first is cell.second
    assert cell.first.has_init
    assert table.tolist() == hyperinit.materialize(cell).second.tolist() == [1, 2]


def test_another_thread_builds_and_compiles_as_usual():
    def work():
        mindspore.set_seed(1)
        model = holding(rnn=nn.GRU(4, 3), table=nn.Embedding(5, 4, padding_idx=1))
        model.noise = Parameter(ops.randn(3))
        model.low = Parameter(Tensor([1.0], mindspore.bfloat16))
        del model.low
        dense = nn.Dense(4, 3)
        outputs = compiled_call(dense, Tensor(INPUTS))
        return {**weights(model), "outputs": outputs.asnumpy()}

    with ThreadPoolExecutor(1) as other:
        expected = other.submit(work).result()
        with deferring():
            assert_same(other.submit(work).result(), expected)


@pytest.mark.parametrize(
    "use",
    [
        lambda dense, path: dense(Tensor(INPUTS)),
        lambda dense, path: compiled_call(dense, Tensor(INPUTS)),
        lambda dense, path: dense.weight.asnumpy(),
        lambda dense, path: np.asarray(dense.weight.data),
        lambda dense, path: dense.weight.tolist(),
        lambda dense, path: ops.matmul(Tensor(INPUTS), dense.weight.T),
        lambda dense, path: dense.init_parameters_data(),
        lambda dense, path: Parameter(dense.weight),
        lambda dense, path: mindspore.save_checkpoint(dense, str(path / "dense.ckpt")),
        lambda dense, path: pickle.dumps(dense),
        lambda dense, path: dense.weight.to("CPU"),
        lambda dense, path: dense.weight.move_to("CPU"),
        lambda dense, path: dense.weight.to_dlpack(),
        lambda dense, path: nn.Dense(4, 3).weight.set_data(dense.weight),
    ],
    ids=[
        *("forward", "jit", "asnumpy", "asarray", "tolist", "operator", "init_parameters_data"),
        *("Parameter", "save", "pickle", "to", "move_to", "dlpack", "set_data"),
    ],
)
def test_using_a_deferred_model_is_refused_and_harms_nothing(use, tmp_path):
    dense = deferred(nn.Dense, 4, 3)
    with refused(r"(?i)materiali[sz]e"):
        use(dense, tmp_path)
    assert_same(materialized(dense), materialized(deferred(nn.Dense, 4, 3)))


@pytest.mark.parametrize("mode", ["ast", "bytecode"])
def test_a_compiled_function_is_refused_until_the_weights_are_real(mode):
    if mode == "bytecode" and sys.version_info >= (3, 12):
        pytest.skip("MindSpore captures bytecode only up to Python 3.11")
    rnn = deferred(nn.RNN, 4, 3)

    @mindspore.jit(capture_mode=mode)
    def scaled(x):
        return rnn.w_ih_list[0] * x

    warned = pytest.warns(hyperinit.HyperinitWarning, match="'weight_ih_l0' has no values")
    with warned, pytest.raises(RuntimeError):
        scaled(Tensor(2.0)).asnumpy()
    expected = materialized(rnn)["weight_ih_l0"] * 2
    assert_same(scaled(Tensor(2.0)).asnumpy(), expected)


@pytest.mark.parametrize("take", [Tensor, lambda weight: Tensor(0.0).assign_value(weight)])
def test_a_tensor_that_takes_a_deferred_ones_memory_unseen_cannot_be_read(take):
    with pytest.raises(RuntimeError, match="meta"):
        take(deferred(layer).weight).asnumpy()


def test_a_deferred_model_prints():
    embedding = deferred(nn.Embedding, 5, 4)
    assert "name=embedding_table, shape=(5, 4)" in str(embedding)
    assert "deferred" in str(embedding.embedding_table.data)


@converts_cells
def test_to_empty_is_refused():
    dense = deferred(nn.Dense, 4, 3).to_empty(device="CPU")
    with pytest.raises(hyperinit.HyperinitError, match=r"'weight'.*to_empty"):
        hyperinit.materialize(dense, seed=0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@converts_cells
def test_casting_keeps_the_recipes(dtype):
    def build():
        return holding(dense=nn.Dense(4, 3), norm=nn.LayerNorm([3]))

    expected = materialized(deferred(build))
    by_to, by_parameter = deferred(build).to(getattr(mindspore, dtype)), deferred(build)
    for parameter in by_parameter.get_parameters():
        parameter.set_dtype(getattr(mindspore, dtype))
    for model in (by_to, by_parameter):
        for name, parameter in hyperinit.materialize(model, seed=0).parameters_and_names():
            assert parameter.dtype == getattr(mindspore, dtype)
            assert parameter.get_bytes() == expected[name].astype(dtype).tobytes()


def test_mindspores_own_loader_fills_a_deferred_model(tmp_path):
    saved, path = nn.Dense(4, 3), str(tmp_path / "dense.ckpt")
    mindspore.save_checkpoint(saved, path)
    dense = deferred(nn.Dense, 4, 3)
    mindspore.load_param_into_net(dense, mindspore.load_checkpoint(path))
    assert_same(weights(dense), weights(saved))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_wrapped_model_with_an_earlier_optimizer_trains(compiled):
    dense = deferred(nn.Dense, 4, 3)
    step = nn.TrainOneStepCell(
        nn.WithLossCell(dense, nn.MSELoss()), nn.Adam(dense.trainable_params(), 0.05)
    )
    hyperinit.materialize(step if compiled else dense, seed=0)
    assert_same(weights(dense), materialized(deferred(nn.Dense, 4, 3)))
    run = partial(compiled_call, step) if compiled else step
    losses = [float(run(Tensor(INPUTS), ops.ones((2, 3)))) for _ in range(3)]
    assert losses[2] < losses[1] < losses[0]


def test_a_block_keeps_no_model_alive():
    with deferring():
        gone = weakref.ref(nn.Dense(4, 3))
        gc.collect()
        assert gone() is None

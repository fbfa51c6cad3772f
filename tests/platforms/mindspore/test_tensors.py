import mindspore
import numpy as np
import pytest
from mindspore import Parameter, Tensor, mint, nn

import hyperinit
from hyperinit.core.filling.memory import host_array
from hyperinit.plugins import as_dtype, choice
from tests.counting import Counted
from tests.platforms.mindspore.models import (
    assert_same,
    deferred,
    deferring,
    holding,
    layer,
    materialized,
    weights,
)

DTYPES = ["bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float64", "complex64"]


@pytest.fixture
def backend():
    return choice.named("mindspore").adapter()


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_installing_copies_nothing_and_writing_moves_nothing(backend, dtype, shape):
    (info,) = backend.describe(deferred(layer))
    values = host_array(shape, as_dtype(dtype))
    values[...] = 1
    backend.install(info, values, "cpu")
    assert_same(backend.read(info.tensor), values)
    backend.write(info.tensor, np.zeros_like(values))
    assert_same(backend.read(info.tensor), np.zeros_like(values))
    assert not values.any()


def test_a_dtype_that_mindspore_lacks_is_refused_and_harms_nothing():
    cell = deferred(layer)
    with pytest.raises(hyperinit.HyperinitError, match="float8_e4m3fn"):
        hyperinit.materialize(cell, seed=0, dtype="float8_e4m3fn")
    assert_same(materialized(cell), materialized(deferred(layer)))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: nn.WithLossCell(model, nn.MSELoss()),
        lambda model: nn.WithEvalCell(model, nn.MSELoss()),
        lambda model: nn.TrainOneStepCell(model, nn.SGD(model.trainable_params())),
        lambda model: mindspore.amp.auto_mixed_precision(model, "O2"),
        lambda model: mindspore.amp.auto_mixed_precision(model, "O3"),
        lambda model: model.recompute() or model,
    ],
    ids=["loss", "eval", "step", "O2", "O3", "recompute"],
)
def test_wrappers_change_no_name_and_no_value(backend, wrap):
    def build():
        return nn.SequentialCell(nn.Dense(4, 3), nn.BatchNorm1d(3, gamma_init="normal"))

    expected = materialized(deferred(build))
    wrapped = hyperinit.materialize(wrap(deferred(build)), seed=0)
    found = {info.name: info.tensor for info in backend.describe(wrapped)}
    assert_same({name: found[name].asnumpy() for name in expected}, expected)


def test_a_child_that_is_merely_called_network_keeps_its_name(backend):
    (info,) = backend.describe(holding(network=layer()))
    assert info.name == "network.weight"


def network():
    return holding(
        table=nn.Embedding(5, 4),
        conv=nn.Conv1d(4, 3, 2),
        mint_conv=mint.nn.Conv1d(4, 3, 2),
        norm=nn.BatchNorm1d(3),
        mint_norm=mint.nn.BatchNorm1d(3),
        slope=nn.PReLU(),
        rnn=nn.GRU(3, 2),
        named=holding(weight=Parameter(Tensor([1.0]))),
    )


def test_a_checkpoint_of_mindspores_own_loads_by_parameter_name(tmp_path):
    saved, model = network(), deferred(network)
    saved.named.weight.name = model.named.weight.name = "not_its_path"
    for number, parameter in enumerate(saved.get_parameters()):
        parameter.set_data(parameter + number)
    mindspore.save_checkpoint(saved, str(tmp_path / "model.ckpt"))
    hyperinit.load(model, tmp_path / "model.ckpt")
    assert_same(weights(model), weights(saved))


def test_a_state_dict_loads_with_its_ties_and_its_wrappers_names():
    def build(tied=True):
        model = holding(table=nn.Embedding(4, 4), norm=nn.BatchNorm1d(4), head=nn.Dense(4, 4))
        if tied:
            model.head.weight = model.table.embedding_table
        return model

    for make in (build, lambda: mindspore.amp.auto_mixed_precision(build(), "O2")):
        saved, model = hyperinit.materialize(deferred(make), seed=1), deferred(make)
        hyperinit.load(model, saved.state_dict(), unexpected="error")
        assert_same(weights(model), weights(saved))
    with pytest.raises(hyperinit.HyperinitError, match="differ"):
        hyperinit.load(deferred(build), build(tied=False).state_dict())


def test_names_that_are_each_others_paths_draw_a_warning():
    def build():
        model = holding(a=nn.Dense(2, 2, has_bias=False), b=nn.Dense(2, 2, has_bias=False))
        model.a.weight.name, model.b.weight.name = "b.weight", "a.weight"
        return model

    saved = build()
    with pytest.warns(hyperinit.HyperinitWarning, match="paths of others"):
        hyperinit.load(deferred(build), saved.state_dict())
    hyperinit.load(model := deferred(build), saved.state_dict(), rename={})
    assert_same(weights(model), weights(saved))


def test_pytorchs_names_and_shapes_are_translated_by_the_layers_type():
    model = deferred(network)
    del model.rnn, model.named
    shapes = {"table.weight": (5, 4), "slope.weight": (1,), "mint_conv.bias": (3,)}
    shapes |= dict.fromkeys(("conv.weight", "mint_conv.weight"), (3, 4, 2))
    for norm in ("norm", "mint_norm"):
        shapes |= {f"{norm}.{n}": (3,) for n in ("weight", "bias", "running_mean", "running_var")}
    random = np.random.default_rng(0)
    stored = {name: random.random(shape, np.float32) for name, shape in shapes.items()}
    stored |= {f"{norm}.num_batches_tracked": np.array(7) for norm in ("norm", "mint_norm")}
    hyperinit.load(model, stored, saved_by="torch")
    loaded = weights(model)
    assert_same(loaded["conv.weight"], stored["conv.weight"][:, :, None])
    for ours, theirs in [
        ("table.embedding_table", "table.weight"),
        ("slope.w", "slope.weight"),
        ("norm.gamma", "norm.weight"),
        ("norm.moving_variance", "norm.running_var"),
        *((name, name) for name in stored if name.startswith("mint_")),
    ]:
        assert_same(loaded[ours], stored[theirs])


def test_a_stored_tensor_is_a_recipe_that_a_block_builds_on_and_never_reads(backend):
    cell, stored = deferred(layer), Counted(np.arange(24, dtype=np.float32).reshape(6, 4))
    backend._set_recipe(next(backend.describe(cell)), stored)
    with deferring():
        cell.register_buffer("sums", cell.weight.sum(1))
        cell.moving_mean = Parameter(cell.weight[0] / 2, requires_grad=False)
        cell.weight[5] = 0
    assert not stored.reads
    filled = weights(hyperinit.materialize(cell))
    assert_same(filled["sums"], stored.array.sum(1))
    assert_same(filled["moving_mean"], stored.array[0] / 2)
    assert_same(filled["weight"], np.concatenate([stored.array[:5], 0 * stored.array[5:]]))


def test_running_statistics_wait_for_the_fill_too(tmp_path):
    saved, norm = nn.BatchNorm1d(3, moving_mean_init="normal"), deferred(nn.BatchNorm1d, 3)
    mindspore.save_checkpoint(saved, str(tmp_path / "norm.ckpt"))
    assert not hyperinit.load(norm, tmp_path / "norm.ckpt", defer=True).bytes_read
    assert norm.moving_mean.has_init
    assert_same(materialized(norm), weights(saved))


def test_a_move_to_the_accelerator_is_left_to_the_fill(monkeypatch):
    def build():
        made = mint.empty(6, 4, device="Ascend").normal_(0, 0.01)
        return holding(weight=Parameter(made.to("Ascend").move_to("Ascend")))

    with monkeypatch.context() as patch:
        patch.setattr(mindspore, "get_current_device", lambda: ("Ascend", 3))
        cell = deferred(build)
        with pytest.raises(hyperinit.HyperinitError, match="cannot move to 'GPU'"):
            cell.weight.move_to("GPU")
    assert_same(materialized(cell), materialized(deferred(layer)))


def test_nothing_is_gathered_without_a_process_group(backend):
    assert backend._all_gather(b"alone") is None

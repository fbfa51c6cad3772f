"""What a backend may do that the built-in ones do not."""

import itertools
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import hyperinit
from hyperinit import Mesh, Replicate, Shard, ShardPlan, TensorSpec
from hyperinit.plugins import (
    BackendRegistration,
    Convention,
    Draw,
    Normal,
    UsageError,
    as_dtype,
)
from hyperinit.plugins.registry import KnownBackend, registry
from tests import toy
from tests.toy import Model, Tensor, ToyBackend

MESH = Mesh(dp=2, tp=4)
STORED = np.arange(80, dtype=np.float32).reshape(8, 10)


@pytest.fixture(autouse=True)
def _toy(monkeypatch):
    toy.register(monkeypatch)


def drawn(shape=(8, 10), **options):
    return Tensor(Draw(shape, "float32", Normal(0, 1)), **options)


def laid_out(*placements):
    return Model({"w": drawn(spec=TensorSpec((8, 10), "float32", MESH, placements))})


@pytest.mark.parametrize(
    ("ranks", "placements", "index"),
    [
        (range(8), [Shard(0), Shard(1)], np.s_[:]),
        (range(4, 8), [Shard(0), Shard(1)], np.s_[4:]),
        ([1, 5], [Replicate(), Shard(1)], np.s_[:, 3:6]),
        ([3, 0, 99], [Replicate(), Shard(1)], np.s_[:, [0, 1, 2, 9]]),
    ],
)
def test_a_process_gets_the_shards_of_its_devices_joined(
    ranks, placements, index, monkeypatch, tmp_path
):
    whole = hyperinit.materialize(Model({"w": drawn()}), seed=0)["w"]
    monkeypatch.setattr(ToyBackend, "local_ranks", lambda _: ranks)
    np.testing.assert_array_equal(
        hyperinit.materialize(laid_out(*placements), seed=0)["w"], whole[index]
    )

    save_file({"w": STORED}, tmp_path / "model.safetensors")
    model = laid_out(*placements)
    hyperinit.load(model, tmp_path)
    hyperinit.load(model, tmp_path, mode="add")
    np.testing.assert_array_equal(model["w"], 2 * STORED[index])

    monkeypatch.setattr(ToyBackend, "spec_of", lambda _, tensor: tensor.options["spec"])
    hyperinit.load(twin := laid_out(*placements), model.tensors)
    np.testing.assert_array_equal(twin["w"], model["w"])


def test_equal_shards_are_read_once(monkeypatch, tmp_path):
    monkeypatch.setattr(ToyBackend, "local_ranks", lambda _: range(8))
    save_file({"w": STORED}, tmp_path / "model.safetensors")
    assert hyperinit.load(laid_out(Replicate(), Shard(0)), tmp_path).bytes_read == STORED.nbytes


def test_several_shards_of_a_tensor_with_a_local_shape_are_refused(monkeypatch):
    monkeypatch.setattr(ToyBackend, "local_ranks", lambda _: range(8))
    spec = TensorSpec((8, 10), "float32", MESH, [Shard(0), Replicate()])
    with pytest.raises(UsageError, match="several shards of 'w'"):
        hyperinit.materialize(Model({"w": drawn((4, 10), spec=spec, local=True)}), seed=0)


@dataclass(slots=True)
class Baseless:
    tensors: dict


def test_a_backend_claims_a_model_by_a_method(monkeypatch):
    model = Baseless({"w": drawn()})
    with pytest.raises(TypeError, match="not Baseless"):
        hyperinit.materialize(model, seed=0)
    monkeypatch.setattr(ToyBackend, "owns", lambda _, thing: hasattr(thing, "tensors"))
    with monkeypatch.context() as patch:
        patch.setattr(ToyBackend, "install", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            hyperinit.materialize(model, seed=0)
    assert hyperinit.materialize(model, seed=0).tensors["w"].array.shape == (8, 10)


def test_a_plans_layout_is_known_though_no_attribute_is_set():
    tensor = drawn()
    names = set(vars(tensor))
    hyperinit.materialize(
        Model({"w": tensor}), seed=0, plan=ShardPlan(Mesh(tp=2), {"w": Shard(0)}, 1)
    )
    assert set(vars(tensor)) == names
    assert hyperinit.spec_of(tensor) == TensorSpec((8, 10), "float32", Mesh(tp=2), Shard(0))


class ScalarType:
    """As JAX's are."""

    dtype = np.dtype(ml_dtypes.bfloat16)


@pytest.mark.parametrize("dtype", [ScalarType, float, int, bool, "<f2", "B", "<H", "F", "b", "?"])
def test_a_dtype_is_read_as_numpy_reads_it(dtype):
    assert as_dtype(dtype) == np.dtype(dtype)


@pytest.mark.parametrize("dtype", [None, object, str, "float33", [1]])
def test_a_dtype_that_holds_no_numbers_is_refused(dtype):
    with pytest.raises(UsageError, match="Unknown dtype"):
        as_dtype(dtype)


def convolution(monkeypatch, shape, own, saved=None):
    for name, convention in {"toy": own, "other": saved}.items():
        registration = BackendRegistration(
            name=name,
            modules=["numpy" if name == "toy" else "absent"],
            interface=1,
            load=ToyBackend,
            conventions={"conv1d.weight": convention} if convention else {},
        )
        monkeypatch.setitem(registry().backends, name, KnownBackend(registration))
    return Model({"weight": drawn(shape, role="conv1d.weight")})


@pytest.mark.parametrize("own", list(itertools.permutations(range(3))))
@pytest.mark.parametrize("saved", [(0, 1, 2), (1, 2, 0), (2, 1, 0)])
def test_axes_lead_from_any_order_to_any_other(own, saved, monkeypatch):
    pytorchs = STORED.reshape(2, 5, 8)
    conventions = (Convention(("weight",), axes=axes) for axes in (own, saved))
    model = convolution(monkeypatch, pytorchs.transpose(own).shape, *conventions)
    hyperinit.load(model, {"weight": pytorchs.transpose(saved)}, saved_by="other")
    np.testing.assert_array_equal(model["weight"], pytorchs.transpose(own))


def test_axes_combine_with_mindspores_extra_axis(monkeypatch):
    model = convolution(monkeypatch, (8, 5, 2), Convention(("weight",), axes=(2, 1, 0)))
    hyperinit.load(model, {"weight": STORED.reshape(2, 5, 1, 8)}, saved_by="mindspore")
    np.testing.assert_array_equal(model["weight"], STORED.reshape(2, 5, 8).T)


def test_an_order_that_the_shape_hides_needs_the_saver(monkeypatch):
    model = convolution(monkeypatch, (4, 5, 4), Convention(("weight",), axes=(2, 1, 0)))
    with pytest.raises(hyperinit.HyperinitError, match="saved_by"):
        hyperinit.load(model, {"weight": STORED.reshape(4, 5, 4)})


def test_only_a_matrix_is_transposed(monkeypatch):
    model = convolution(monkeypatch, (4, 5, 4), Convention(("weight",), transposed=True))
    with pytest.raises(hyperinit.HyperinitError, match=r"\(4, 5, 4\).*transpose 2 dimensions"):
        hyperinit.load(model, {"weight": STORED.reshape(4, 5, 4)}, saved_by="torch")


@pytest.mark.parametrize("options", [{"axes": (1, 1)}, {"axes": (1, 0), "transposed": True}])
def test_axes_must_be_one_permutation(options):
    with pytest.raises(UsageError, match="each dimension once"):
        Convention(("weight",), **options)

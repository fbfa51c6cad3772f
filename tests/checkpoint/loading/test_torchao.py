"""Weights of torchao's wrapper subclasses. The oracle is ``load_state_dict``."""

import warnings

import pytest

from hyperinit import HyperinitError, init_empty_weights, load, materialize

torch = pytest.importorskip("torch")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    pytest.importorskip("torchao")
    from torchao import float8, quantization
    from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor
    from torchao.prototype.quantized_training import int8_weight_only_quantized_training
    from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

nn = torch.nn
pytestmark = pytest.mark.backend("torch")


def network():
    return nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 16))


def quantised(kind, seed=0):
    torch.manual_seed(seed)
    model = network()
    if kind == "nf4":
        model[1].weight = nn.Parameter(to_nf4(model[1].weight.data, 16, 4), requires_grad=False)
    else:
        configs = {
            "int8": quantization.Int8WeightOnlyConfig,
            "float8": quantization.Float8WeightOnlyConfig,
            "trainable int8": int8_weight_only_quantized_training,
        }
        quantization.quantize_(model, configs[kind]())
    return model


def contents(model):
    weight = model[1].weight
    inner = [getattr(weight, name) for name in weight.__tensor_flatten__()[0]]
    return type(weight), [each.tolist() for each in (*inner, model[1].bias)]


@pytest.mark.parametrize("kind", ["int8", "float8", "nf4", "trainable int8"])
@pytest.mark.parametrize("source", ["plain", "quantised"])
def test_a_quantised_model_gets_what_load_state_dict_gives_or_is_untouched(tmp_path, kind, source):
    model, state = (
        quantised(kind),
        (network() if source == "plain" else quantised(kind, 1)).state_dict(),
    )
    before, oracle = contents(model), quantised(kind)
    if source == "plain" and kind in ("int8", "float8"):
        with pytest.raises(RuntimeError):
            oracle.load_state_dict(state)
        with pytest.raises(HyperinitError, match=r"'1\.weight' is a \w+8Tensor.*not take plain"):
            load(model, state)
        assert contents(model) == before
        return
    torch.save(state, tmp_path / "model.pt")
    torch.manual_seed(0)
    oracle.load_state_dict(state)
    torch.manual_seed(0)
    load(model, tmp_path if source == "plain" else state)
    assert contents(model) == contents(oracle) != before


def test_what_a_quantised_weight_cannot_do_is_refused_by_name():
    deferred = init_empty_weights()(quantised)("int8")
    attempts = [
        (lambda: load(deferred, network().state_dict()), "is a deferred Int8Tensor"),
        (lambda: materialize(deferred), "is a deferred Int8Tensor"),
        (lambda: load(network(), quantised("int8").state_dict()), "is a Int8Tensor.*Dequantise"),
        (lambda: load(quantised("nf4"), network().state_dict(), mode="add"), ".*cannot be added"),
        (lambda: load(quantised("int8"), quantised("float8").state_dict()), ".*Float8Tensor"),
    ]
    for attempt, words in attempts:
        with pytest.raises(HyperinitError, match=rf"'1\.weight' {words}"):
            attempt()
    assert deferred[0].weight.is_meta


def for_float8_all_gather(model):
    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    return float8.convert_to_float8_training(model, config=config)


@pytest.fixture(scope="module")
def mesh():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    yield init_device_mesh("cpu", (2,))
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("in_block", [False, True])
@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("way", ["materialize", "load", "defer", "to_empty"])
def test_float8_all_gather_keeps_its_class(mesh, way, sharded, in_block):
    from torch.distributed.fsdp import fully_shard

    whole = materialize(init_empty_weights()(network)(), seed=0, dtype="bfloat16")
    with init_empty_weights():
        model = for_float8_all_gather(network()) if in_block else network()
    model = model if in_block else for_float8_all_gather(model)
    if sharded:
        fully_shard(model, mesh=mesh)
    if way == "to_empty":
        model.to_empty(device="cpu")
    if way in ("load", "defer"):
        load(model, whole.state_dict(), defer=way == "defer", dtype="bfloat16")
    materialize(model, seed=int(way in ("load", "defer")), dtype="bfloat16")
    weight = model[1].weight
    local = weight._local_tensor if sharded else weight
    assert type(local) is WeightWithDynamicFloat8CastTensor
    assert (local.device.type, local.dtype, weight.requires_grad) == ("cpu", torch.bfloat16, True)
    assert torch.equal(local._tensor, whole[1].weight[8 * sharded :])
    if not sharded:
        model(torch.rand(16, 32, dtype=torch.bfloat16)).sum().backward()
        assert weight.grad.any()
        load(model, {"1.weight": torch.ones(16, 32)}, missing="skip")
        assert type(model[1].weight) is type(local)
        assert local._tensor.eq(1).all()

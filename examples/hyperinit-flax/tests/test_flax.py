import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from flax.nnx import initializers
from safetensors.torch import save_file

import hyperinit

MESH = jax.make_mesh((2, 4), ("dp", "tp"), (jax.sharding.AxisType.Auto,) * 2)
SHUFFLED = jax.sharding.Mesh(np.array(jax.devices())[[[3, 1, 6, 0], [7, 2, 4, 5]]], ("dp", "tp"))
LAYOUTS = [("dp", "tp"), (None, "tp"), (("tp", "dp"), None), (None, ("dp", "tp")), (None, None)]


def deferred_linear(layout, mesh=MESH, init=initializers.normal(0.02)):  # noqa: B008
    with hyperinit.init_empty_weights(), jax.set_mesh(mesh):
        return nnx.Linear(16, 24, kernel_init=nnx.with_partitioning(init, layout), rngs=nnx.Rngs(0))


def assert_sharded(variable, expected, layout, mesh):
    array = variable[...]
    assert array.sharding == jax.NamedSharding(mesh, jax.P(*layout))
    assert len(array.addressable_shards) == 8
    for shard in array.addressable_shards:
        np.testing.assert_array_equal(shard.data, expected[shard.index], strict=True)


@pytest.mark.parametrize("mesh", [MESH, SHUFFLED])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_eight_devices_get_their_parts_of_pytorchs_bits(layout, mesh):
    with hyperinit.init_empty_weights():
        theirs = torch.nn.ParameterDict({"kernel": torch.empty(16, 24).normal_(std=0.02)})
    expected = hyperinit.materialize(theirs, seed=3)["kernel"].detach().numpy()
    ours = hyperinit.materialize(copy.deepcopy(deferred_linear(layout, mesh)), seed=3)
    assert_sharded(ours.kernel, expected, layout, mesh)
    spec = hyperinit.spec_of(ours.kernel)
    for shard in ours.kernel[...].addressable_shards:
        (box,) = spec.boxes(shard.device.id)
        np.testing.assert_array_equal(expected[box], shard.data)


def test_xaviers_rule_gives_pytorchs_bits():
    with hyperinit.init_empty_weights():
        theirs = torch.nn.ParameterDict({"kernel": torch.empty(16, 24)})
        torch.nn.init.xavier_uniform_(theirs["kernel"])
    ours = deferred_linear(("dp", "tp"), init=initializers.xavier_uniform())
    for model in (ours, theirs):
        hyperinit.materialize(model, seed=3)
    assert_sharded(ours.kernel, theirs["kernel"].detach().numpy(), ("dp", "tp"), MESH)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_eight_devices_load_their_parts_and_each_byte_is_read_once(layout, tmp_path):
    saved = torch.nn.Linear(16, 24).state_dict()
    save_file(saved, tmp_path / "model.safetensors", {"format": "pt"})
    ours, expected = deferred_linear(layout), saved["weight"].numpy().T
    assert hyperinit.load(ours, tmp_path).bytes_read == 4 * (16 * 24 + 24)
    assert_sharded(ours.kernel, expected, layout, MESH)
    hyperinit.load(ours, tmp_path, mode="add")
    assert_sharded(ours.kernel, 2 * expected, layout, MESH)


@pytest.mark.parametrize("window", [(3,), (3, 3), (2, 3), (3, 3, 3)])
def test_pytorchs_convolution_and_norm_compute_the_same(window, tmp_path):
    dims = len(window)
    conv, norm = (getattr(torch.nn, f"{kind}{dims}d") for kind in ("Conv", "BatchNorm"))
    theirs = torch.nn.Sequential(conv(3, 3, window), norm(3))  # The shapes give no hint.
    inputs = torch.randn(2, 3, *[5] * dims)
    theirs(inputs)  # This moves the running statistics.
    torch.save(theirs.eval().state_dict(), tmp_path / "model.pt")

    with hyperinit.init_empty_weights():
        rngs = nnx.Rngs(0)
        conv = nnx.Conv(3, 3, window, padding="VALID", rngs=rngs)
        ours = nnx.Sequential(conv, nnx.BatchNorm(3, use_running_average=True, rngs=rngs))
    hyperinit.load(ours, tmp_path / "model.pt", rename={"layers": ""})
    expected = theirs(inputs).detach().movedim(1, -1)
    np.testing.assert_allclose(ours(inputs.movedim(1, -1).numpy()), expected, atol=1e-5)


class Network(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(512, 64, rngs=rngs)
        self.attend = nnx.MultiHeadAttention(4, 64, decode=False, rngs=rngs)
        self.cell = nnx.GRUCell(64, 64, rngs=rngs)
        self.drop = nnx.Dropout(0.1, rngs=rngs)
        self.stack = nnx.vmap(lambda rngs: nnx.Linear(64, 64, rngs=rngs))(rngs.split(2))
        self.gain = nnx.Param(jnp.linspace(1, 2, 64))

    def __call__(self, tokens):
        hidden = self.drop(self.attend(self.embed(tokens))) * self.gain
        carry = self.cell.initialize_carry(hidden[:, 0].shape, nnx.Rngs(0))
        return self.cell(carry, hidden[:, 0] @ self.stack.kernel[0])[1]


def test_a_network_is_distributed_as_flaxs_own_and_trains():
    with hyperinit.init_empty_weights():
        ours = Network(nnx.Rngs(0))
    hyperinit.materialize(ours, seed=0, dtype=jnp.float32)

    def compare(found, plain):
        assert (found.shape, found.dtype) == (plain.shape, plain.dtype)
        quantiles = (np.quantile(np.abs(each), [0.5, 0.9]) for each in (found, plain))
        np.testing.assert_allclose(*quantiles, rtol=0.08)

    jax.tree.map(compare, *(nnx.state(each, nnx.Param) for each in (ours, Network(nnx.Rngs(0)))))
    gradients = nnx.jit(nnx.grad(lambda model: model(jnp.ones((2, 3), int)).sum()))(ours)
    assert np.abs(gradients["embed"]["embedding"][1]).sum() > 0


@pytest.mark.parametrize(
    "init",
    [
        lambda key, shape, dtype: jax.random.normal(key, (), dtype) * jnp.ones(shape, dtype),
        lambda key, shape, dtype: jnp.broadcast_to(jax.random.normal(key, (24,), dtype), shape),
    ],
)
def test_a_draw_that_is_broadcast_is_left_to_jax(init):
    kernel = hyperinit.materialize(deferred_linear(("dp", "tp"), init=init), seed=0).kernel[...]
    assert kernel.any()
    assert (np.asarray(kernel) == np.asarray(kernel)[0]).all()


def test_an_array_keeps_the_sharding_that_it_came_with():
    values = np.arange(8, dtype="float32")
    with hyperinit.init_empty_weights():
        array = jax.device_put(values, jax.NamedSharding(MESH, jax.P("tp")))
        model = nnx.Dict(gain=nnx.Param(array))
    assert_sharded(hyperinit.materialize(model).gain, values, ("tp",), MESH)


def test_a_sharding_needs_a_mesh_and_an_even_split():
    with pytest.raises(hyperinit.HyperinitError, match="no mesh"), hyperinit.init_empty_weights():
        nnx.Param(jnp.ones(8), out_sharding=("tp",))
    with hyperinit.init_empty_weights():
        model = nnx.Dict(gain=nnx.Param(jnp.ones(6), out_sharding=("tp",), mesh=MESH))
    with pytest.raises(ValueError, match="divi"):
        hyperinit.materialize(model, seed=0)

"""A module's own part in loading. The oracle is ``load_state_dict``."""

import copy
import pickle
import warnings

import pytest

from hyperinit import (
    HyperinitError,
    HyperinitWarning,
    Mesh,
    Shard,
    ShardPlan,
    init_empty_weights,
    load,
    materialize,
)

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.backend("torch")


class Cached(nn.Linear):
    """A post-hook rebuilds a cache from the weight."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("cache", torch.zeros(4, 4), persistent=False)
        self.register_load_state_dict_post_hook(Cached.rebuild)

    def rebuild(self, keys):
        self.cache = self.weight.detach() * 2

    def forward(self, x):
        return x @ self.cache


class Gained(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.state = {"gain": 1.0, "taps": (torch.zeros(1), torch.zeros(2)), "by": {0: 0, 7: 0}}

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state

    def forward(self, x):
        assert type(self.state["taps"]) is tuple
        return (
            super().forward(x) * self.state["gain"]
            + self.state["taps"][1].sum()
            + self.state["by"][7]
        )


class Fused(nn.Module):
    """A pre-hook joins what older checkpoints hold apart."""

    def __init__(self):
        super().__init__()
        self.qk = nn.Linear(4, 4, bias=False)
        self.register_load_state_dict_pre_hook(Fused.fuse)

    def fuse(self, state, prefix, *_):
        q, k = state.pop(prefix + "q"), state.pop(prefix + "k")
        state[prefix + "qk.weight"] = torch.cat([q, k.t().reshape(2, 2, 2).flatten(1)])

    def forward(self, x):
        return self.qk(x)


class Versioned(nn.Linear):
    """Its loader converts old weights in place, replaces a layer, and works after the copy."""

    _version = 2

    def __init__(self):
        super().__init__(4, 4)
        self.head, self.total = nn.Linear(4, 1), None

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[prefix + "weight"][0].neg_()
        self.head = nn.Linear(4, len(state[prefix + "head.bias"]))
        self.offset = state.pop(prefix + "offset")
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        self.total = self.weight.sum().item()

    def forward(self, x):
        assert type(self.offset) is torch.Tensor
        return self.head(super().forward(x)) + self.total + self.offset


class Assigning(nn.Module):
    """It does what no lazy tensor can."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(0))
        self.register_load_state_dict_pre_hook(Assigning.assign)

    def assign(self, state, prefix, *_):
        self.table.data = state[prefix + "table"].unsqueeze_(0).clone()

    def forward(self, x):
        return x + self.table


def network():
    return nn.Sequential(Cached(), Gained(), Fused(), Versioned(), Assigning(), nn.LazyLinear(3))


def stored(version=2):
    torch.manual_seed(0)
    model = network()
    model[3].head, model[5] = nn.Linear(4, 4), nn.Linear(4, 3)
    model[1].state = {"gain": 8.0, "taps": (torch.rand(1), torch.rand(2)), "by": {0: 1, 7: 5}}
    state = model.state_dict()
    del state["2.qk.weight"]
    state.update({"2.q": torch.rand(2, 4), "2.k": torch.rand(4, 2), "3.offset": torch.rand(4)})
    state["4.table"] = torch.rand(4)
    state._metadata["3"]["version"] = version
    return state


def output(model):
    return model(torch.arange(8.0).reshape(2, 4))


def expected(state):
    model = network()
    model.load_state_dict(copy.deepcopy(state))
    return output(model)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("source", ["file", "mapping", "nested"])
@pytest.mark.parametrize("way", ["real", "deferred", "defer", "in a block"])
def test_the_result_is_that_of_load_state_dict(tmp_path, way, source, version):
    state = checkpoint = stored(version)
    if source != "mapping":
        checkpoint = tmp_path / "model.pt"
        torch.save({"epoch": 1, "model": state} if source == "nested" else state, checkpoint)
    if way == "in a block":
        with init_empty_weights():
            load(model := network(), checkpoint, defer=True, unexpected="error")
            model = copy.deepcopy(model)
    else:
        model = network() if way == "real" else init_empty_weights()(network)()
        load(model, checkpoint, defer=way == "defer", unexpected="error")
    if way in ("defer", "in a block"):
        materialize(model)
    assert torch.equal(output(model), expected(state))
    assert b"hyperinit" not in pickle.dumps(model[:5])
    assert torch.equal(state["3.weight"], stored()["3.weight"])


def test_hooks_find_their_keys_under_another_prefix(tmp_path):
    state = stored(version=1)
    torch.save({f"module.{key}": each for key, each in state.items()}, tmp_path / "model.pt")
    load(model := init_empty_weights()(network)(), tmp_path, unexpected="error")
    assert torch.equal(output(model), expected(state))


def test_a_rank_reads_only_its_part_of_what_a_hook_rearranges(tmp_path):
    state = {"q": torch.rand(2, 4), "k": torch.rand(4, 2)}
    torch.save(state, tmp_path / "model.pt")
    model = init_empty_weights()(Fused)()
    report = load(model, tmp_path, plan=ShardPlan(Mesh(tp=4), {"*": Shard(0)}, 1))
    assert torch.equal(model.qk.weight, state["q"][1:])
    assert report.bytes_read == 16


def test_a_post_hook_waits_for_a_skipped_tensor():
    model, weight = init_empty_weights()(Cached)(), torch.rand(4, 4)
    load(model, {"bias": torch.ones(4)}, missing="skip")
    assert not model.cache.any()
    load(model, {"weight": weight}, missing="skip")
    assert torch.equal(model.cache, 2 * weight)


def test_a_hook_may_give_a_tensor_its_own_value_as_a_default():
    def build():
        layer = nn.Linear(2, 2)
        layer.register_load_state_dict_pre_hook(
            lambda m, state, *_: state.setdefault("bias", m.bias)
        )
        return layer

    load(model := init_empty_weights()(build)(), {"weight": torch.ones(2, 2)}, seed=1)
    assert torch.equal(model.bias, materialize(init_empty_weights()(build)(), seed=1).bias)


def test_absent_or_unreadable_extra_state_warns(tmp_path):
    state = nn.Sequential(nn.Linear(4, 4)).state_dict()
    with pytest.warns(HyperinitWarning, match=r"lacks '0\._extra_state'"):
        load(nn.Sequential(Gained()), state)
    load(nn.Sequential(Gained()), state, missing={"*_extra_state": "skip"})
    torch.save(
        {**state, "0._extra_state": {"gain": warnings.catch_warnings}}, tmp_path / "model.pt"
    )
    with pytest.warns(HyperinitWarning, match=r"'0' \(Gained\) keeps its extra state"):
        load(nn.Sequential(Gained()), tmp_path)


def test_a_hook_that_fails_is_named_and_nothing_is_loaded():
    with init_empty_weights():
        model = nn.Sequential(nn.LazyLinear(3), Fused())
    first = {"0.weight": torch.ones(3, 2), "0.bias": torch.ones(3)}
    with pytest.raises(HyperinitError, match=r"'1' \(Fused\) failed: KeyError: '1\.q'"):
        load(model, {**first, "1.k": torch.ones(4, 2)})
    assert model[0].has_uninitialized_params()
    assert model[1].qk.weight.is_meta
    assert load(model, first, missing="skip").missing == ["1.qk.weight"]


def test_a_loader_that_does_all_by_itself_runs_and_warns():
    class Own(nn.Linear):
        def _load_from_state_dict(self, state, prefix, *_):
            self.weight.data.copy_(state[prefix + "packed"] * 2)

    with pytest.warns(HyperinitWarning, match="Own does not call its base class's"):
        load(
            model := init_empty_weights()(Own)(2, 2),
            {"packed": torch.ones(2, 2), "bias": torch.ones(2)},
        )
    assert model.weight.tolist() == [[2, 2], [2, 2]]


@pytest.mark.parametrize("others", [False, True])
def test_a_lazy_layer_takes_the_stored_shape(others):
    saved = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    saved(torch.rand(3, 5))
    with init_empty_weights():
        model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Linear(4, 2))
    stop = 3 if others else 2
    model, saved = model[:stop].eval(), saved[:stop].eval()
    dtype = torch.float64 if others else None
    load(model, saved.state_dict(), dtype=dtype)
    model.to(dtype), saved.to(dtype)
    assert torch.equal(model(x := torch.rand(3, 5, dtype=dtype)), saved(x))


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning", "ignore::DeprecationWarning")
def test_pytorchs_own_hooks(tmp_path):
    def build(weight_norm):
        observer = torch.ao.quantization.PerChannelMinMaxObserver(ch_axis=1)
        spectral = nn.utils.spectral_norm(nn.Linear(4, 4))
        return nn.Sequential(weight_norm(nn.Linear(4, 4)), spectral, observer, nn.BatchNorm1d(4))

    output(saved := build(nn.utils.weight_norm))
    torch.save(saved.state_dict(), tmp_path / "model.pt")
    model = init_empty_weights()(build)(nn.utils.parametrizations.weight_norm)
    load(model, tmp_path, unexpected="error", seed=0)
    assert torch.equal(model[2].max_val, saved[2].max_val)
    assert torch.equal(output(model.eval()), output(saved.eval()))


def test_a_model_that_accelerate_has_offloaded_is_refused(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = accelerate.disk_offload(nn.Sequential(nn.Linear(4, 4)), tmp_path, "cpu")
    with pytest.raises(HyperinitError, match=r"'0\.weight' is offloaded by accelerate"):
        load(model, nn.Sequential(nn.Linear(4, 4)).state_dict())

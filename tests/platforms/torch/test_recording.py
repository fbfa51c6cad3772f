"""Constructors that do odd things must come out as they do plainly."""

import copy
import io
import pickle
import subprocess
import sys
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from hyperinit import (
    HyperinitError,
    HyperinitWarning,
    Mesh,
    Shard,
    ShardPlan,
    init_empty_weights,
    init_on_device,
    materialize,
    summary,
)
from hyperinit.core.recipes import kinds
from hyperinit.core.recipes.kinds import is_portable
from hyperinit.platforms.torch import recorder
from hyperinit.platforms.torch.records import recipe_of


class Holder(nn.Module):
    """Holds what ``make`` returns as a parameter, then lets ``write`` change it."""

    def __init__(self, make, write=None):
        super().__init__()
        data = make()
        self.w = nn.Parameter(data, requires_grad=data.is_floating_point())
        with torch.no_grad():
            if write:
                write(self.w)


def deferred(build, *args, include_buffers=False, **options):
    with init_empty_weights(include_buffers, backend="torch"):
        model = build(*args)
    assert all(parameter.is_meta for parameter in model.parameters())
    return materialize(model, **{"seed": 0, **options})


def grid():
    return torch.arange(24.0).reshape(4, 6)


def assign(index, value):
    return lambda w: w.__setitem__(index, value() if callable(value) else value)


def through_numpy(w):
    array = w.detach().numpy()
    array[0] = 7
    w.mul_(2)
    array[1] = array[0] + 1


def through_an_older_alias():
    data = torch.tensor([1.0, 2.0])
    holder = Holder(lambda: data)
    data.mul_(3)
    return holder.w.detach()


def saved_and_loaded():
    file = io.BytesIO()
    torch.save(torch.tensor([1.0, 2.0]), file)
    return torch.load(io.BytesIO(file.getvalue()))


DETERMINISTIC = {
    "legacy constructor": (lambda: torch.Tensor(4, 6), lambda w: w.fill_(0.1)),
    "legacy data": (lambda: torch.LongTensor([1, 2]), None),
    "from_numpy": (lambda: torch.from_numpy(np.eye(3)), lambda w: w.add_(1)),
    "bfloat16 arithmetic": (lambda: (torch.ones(3, dtype=torch.bfloat16) * 0.3 + 7) / 3, None),
    "promotion": (lambda: torch.ones(3, dtype=torch.int32) / 3 + torch.full((2, 1), 2), None),
    "transcendental": (lambda: torch.log(torch.arange(1, 9.0).repeat(4, 1)).sin(), None),
    "eye": (lambda: torch.empty(4, 6), nn.init.eye_),
    "dirac": (lambda: torch.empty(4, 2, 3), lambda w: nn.init.dirac_(w, groups=2)),
    "steps": (grid, assign(np.s_[:, 1::2], lambda: torch.cos(torch.arange(3)))),
    "list index": (grid, assign(([0, 2], [1, 3]), 9)),
    "array index": (grid, assign(np.array([1, 3]), -1)),
    "mask": (grid, lambda w: w.__setitem__(w > 20, 0)),
    "diagonal": (grid, lambda w: w.fill_diagonal_(-1)),
    "transposed": (grid, lambda w: w.T[2].mul_(3)),
    "view": (grid, lambda w: w.view(2, 2, 6)[:, 0].zero_()),
    "unfold": (lambda: torch.ones(9).cumsum(0).unfold(0, 3, 2).clone(), None),
    "data": (grid, lambda w: setattr(w, "data", w.data.flip(0) * 2)),
    "real data": (grid, lambda w: setattr(w, "data", torch.tensor([5.0]))),
    "set_": (grid, lambda w: w.set_(torch.tensor([5.0]))),
    "resize": (lambda: torch.ones(2).resize_(2, 3).fill_(4), None),
    "out": (lambda: torch.cumsum(torch.ones(3), 0, out=torch.empty(0)), None),
    "same device": (grid, lambda w: w.data.cpu().to("cpu").zero_()),
    "skips meta": (
        lambda: (t := torch.ones(3)).add_(not t.is_meta).add_(t.device.type == "cpu"),
        None,
    ),
    "slice to the cpu": (grid, lambda w: w.data[:, :2].cpu().type(w.type()).zero_()),
    "map_": (grid, lambda w: w.data.map_(torch.ones(4, 6), max)),
    "pickled": (lambda: pickle.loads(pickle.dumps(torch.ones(3))), None),
    "float8": (lambda: torch.full((3,), 1000.0).to(torch.float8_e4m3fn).float(), None),
    "out of a ufunc": (grid, lambda w: torch.exp(grid(), out=w.data)),
    "seeded table": (lambda: nn.init.trunc_normal_(grid(), generator=torch.Generator()), None),
    "its device": (grid, lambda w: w.add_(torch.tensor([1.0] * 6, device=w.device))),
    "new_tensor": (grid, lambda w: w.add_(w.new_tensor([1] * 6) + w.new([2] * 6))),
    "list of tensors": (lambda: torch.tensor([torch.ones(()) * 2, torch.zeros(())]), None),
    "numpy": (grid, through_numpy),
    "apply_": (lambda: torch.ones(3).apply_(lambda x: x + 1), None),
    "older alias": (through_an_older_alias, None),
    "nonzero": (lambda: torch.ones(2, 2).triu().nonzero(), None),
    "cat": (
        lambda: torch.cat([torch.ones(2, 2), torch.stack([torch.zeros(2), grid()[0, :2]])]),
        None,
    ),
    "bits": (lambda: torch.ones(4).view(torch.int16), None),
    "complex": (
        lambda: torch.view_as_real(torch.polar(torch.ones(3), torch.ones(3)).conj() * 2),
        None,
    ),
    "channels last": (lambda: grid().view(1, 2, 3, 4).to(memory_format=torch.channels_last), None),
    "own generator": (lambda: torch.randn(5, generator=torch.Generator().manual_seed(1)), None),
    "torch.load": (saved_and_loaded, None),
    "quantile": (lambda: torch.quantile(torch.arange(5.0), 0.5), None),
    "nothing selected": (grid, lambda w: w.__setitem__(torch.tensor(False), 0)),
    "empty": (lambda: torch.zeros(0, 3), None),
}


@pytest.mark.parametrize("small", [0, 1 << 16], ids=["as large", "as small"])
@pytest.mark.parametrize("case", DETERMINISTIC)
def test_deterministic_code_gives_plain_values(monkeypatch, case, small):
    monkeypatch.setattr(recorder, "_SMALL", small)
    plain, ours = Holder(*DETERMINISTIC[case]).w, deferred(Holder, *DETERMINISTIC[case]).w
    torch.testing.assert_close(ours, plain, rtol=0, atol=0, check_stride=True, equal_nan=True)


def timm_truncated(w):
    w.uniform_(-0.95, 0.95).erfinv_().mul_(0.02 * 2**0.5).add_(0.0).clamp_(min=-0.03, max=0.03)


def per_head(w):
    for number, head in enumerate(w.view(4, 32, 96)):
        head.normal_(number, 0.1)


PORTABLE = {
    "scaled": (lambda: 1 - torch.randn(128, 96) * 0.02, None),
    "shifted": (lambda: (torch.rand(128, 96) - 0.5).neg() / torch.arange(1, 97), None),
    "normal with tensors": (lambda: torch.normal(torch.ones(128, 96), 0.1), None),
    "truncated": (lambda: torch.empty(128, 96), lambda w: nn.init.trunc_normal_(w, 1, 2, 0, 2)),
    "truncated data": (lambda: nn.init.trunc_normal_(torch.tensor([[0.0] * 96] * 128)), None),
    "erfinv": (lambda: torch.empty(128, 96), timm_truncated),
    "heads": (lambda: torch.empty(128, 96), per_head),
    "transposed": (lambda: torch.empty(128, 96), lambda w: nn.init.kaiming_normal_(w.T)),
    "chunk": (lambda: torch.randn(256, 96).chunk(2)[1].clone(), None),
    "joined": (lambda: torch.cat([torch.rand(64, 96), torch.randn(64, 96)]).double(), None),
}
REPLAYED = {
    "orthogonal": (lambda: torch.empty(128, 96), lambda w: nn.init.orthogonal_(w, 2)),
    "sparse": (lambda: torch.empty(128, 96), lambda w: nn.init.sparse_(w, 0.5)),
    "exponential": (lambda: torch.empty(128, 96).exponential_().log(), None),
    "integers": (lambda: torch.randint(0, 9, (128, 96)), None),
    "product": (lambda: torch.randn(128, 8) @ torch.randn(8, 96), None),
}


@pytest.mark.parametrize("case", [*PORTABLE, *REPLAYED])
def test_random_code_has_plain_moments_on_every_layout(case):
    code = {**PORTABLE, **REPLAYED}[case]
    torch.manual_seed(0)
    plain, state = Holder(*code).w.double(), torch.get_rng_state()
    with init_empty_weights(backend="torch"):
        assert is_portable(recipe_of(Holder(*code).w)) == (case in PORTABLE)
    whole = deferred(Holder, *code).w
    for ours, theirs in zip(whole.double().chunk(2), plain.chunk(2), strict=True):
        assert abs(ours.mean() - theirs.mean()) < 0.08 * theirs.std()
        assert 0.8 < ours.std() / theirs.std() < 1.25
    plans = [ShardPlan(Mesh(tp=5), {"w": Shard(1)}, rank) for rank in range(5)]
    assert torch.equal(torch.cat([deferred(Holder, *code, plan=p).w for p in plans], 1), whole)
    assert not torch.equal(deferred(Holder, *code, seed=1).w, whole)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    "initializer",
    [
        nn.init.xavier_uniform_,
        nn.init.xavier_normal_,
        nn.init.kaiming_uniform_,
        nn.init.kaiming_normal_,
        nn.init.orthogonal_,
    ],
)
def test_local_shapes_take_global_fans(initializer):
    whole = deferred(Holder, lambda: torch.empty(6, 8, 3), initializer).w
    plan = ShardPlan(Mesh(tp=2), {"w": Shard(1)}, rank=1, local=True)
    assert torch.equal(
        deferred(Holder, lambda: torch.empty(6, 4, 3), initializer, plan=plan).w, whole[:, 4:]
    )


def test_a_constructor_reads_values_while_weights_stay_unallocated():
    with init_empty_weights(backend="torch"):
        layer, rates = nn.Linear(4, 4), torch.linspace(0, 0.3, 4)
        assert [rate.item() for rate in rates] == pytest.approx([0, 0.1, 0.2, 0.3])
        assert (rates * torch.ones(4)).tolist() == pytest.approx([0, 0.1, 0.2, 0.3])
        assert nn.LayerNorm(2).weight.tolist() == [1, 1]
        assert layer.weight.is_meta


def test_a_random_value_that_was_read_is_fixed():
    with init_empty_weights(backend="torch"):
        layer = nn.Linear(4, 4)
        with pytest.warns(HyperinitWarning, match="read a random value"):
            seen = layer.bias.tolist()
    assert materialize(layer, seed=5).bias.tolist() == seen


@pytest.mark.parametrize("include_buffers", [False, True])
def test_what_outlives_the_block_is_real_unless_it_must_wait(include_buffers):
    with init_empty_weights(include_buffers, backend="torch"):
        model = nn.Linear(4, 4)
        model.register_buffer("mask", torch.ones(300, 300).tril(), persistent=False)
        model.register_buffer("noise", torch.tensor([0.0, 0.0]))
        model.noise.uniform_(1, 2)
        model.table = torch.zeros(2, 3)
        row = model.table[1]
        model.copies = {"bias": [model.bias.detach().clone()]}
        assert model.mask.is_meta == include_buffers
    row += 1
    assert model.table.tolist() == [[0] * 3, [1] * 3]
    assert (model.mask.is_meta, model.noise.is_meta) == (include_buffers, True)
    materialize(model, seed=0)
    assert torch.equal(model.mask, torch.ones(300, 300).tril())
    assert torch.equal(model.copies["bias"][0], model.bias)
    assert 1 <= model.noise.min() < model.noise.max() < 2


def test_the_default_dtype_is_that_of_the_block():
    with init_empty_weights(backend="torch"):
        torch.set_default_dtype(torch.float64)
        try:
            model = Holder(lambda: torch.arange(100_000) / 3)
        finally:
            torch.set_default_dtype(torch.float32)
    assert torch.equal(materialize(model).w, torch.arange(100_000, dtype=torch.float64) / 3)


def test_the_innermost_device_wins():
    with torch.device("meta"), init_empty_weights(backend="torch"):
        outer = Holder(lambda: torch.tensor([3.0]))
        with torch.device("cpu"):
            assert nn.Linear(2, 2).weight.device.type == "cpu"
        with init_on_device("cpu", backend="torch"):
            assert nn.Linear(2, 2).weight.device.type == "cpu"
    assert materialize(outer).w.tolist() == [3.0]


def test_an_inner_device_wins_over_included_buffers():
    with init_empty_weights(include_buffers=True, backend="torch"), torch.device("cpu"):
        model = nn.BatchNorm1d(2)
    assert model.running_var.tolist() == [1, 1]


def test_a_new_parameter_on_older_memory_is_deferred():
    table = grid()
    assert torch.equal(deferred(nn.Embedding.from_pretrained, table).weight, grid())
    assert torch.equal(table, grid())
    with init_empty_weights(backend="torch"):
        duplicate = copy.deepcopy(nn.Embedding.from_pretrained(table))
    table.zero_()
    assert torch.equal(materialize(duplicate).weight, grid())


def test_inference_mode():
    def build():
        model = nn.BatchNorm1d(6).to(torch.float64)
        model(grid().double())
        return model

    with torch.inference_mode():
        torch.testing.assert_close(deferred(build).state_dict(), build().state_dict())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_a_scripted_layer():
    model = deferred(lambda: nn.Sequential(torch.jit.script(nn.Linear(2, 2))))
    assert torch.equal(
        model(torch.zeros(2)), deferred(lambda: nn.Sequential(nn.Linear(2, 2)))[0].bias
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda: Holder(lambda: torch.empty(2, 4, 4), lambda w: [each.normal_() for each in w]),
        lambda: Holder(lambda: torch.cat([torch.randn(4, 4), torch.rand(4, 4)])),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4, False), dim=1),
    ],
    ids=["experts", "heads", "a norm of the shard"],
)
def test_local_code_without_a_known_global_form_is_refused(build):
    rule = "w" if isinstance(build(), Holder) else "*original1"
    with pytest.raises(HyperinitError, match="global form is unknown"):
        deferred(build, plan=ShardPlan(Mesh(tp=2), {rule: Shard(0)}, rank=1, local=True))


def test_a_real_model_is_left_alone():
    real = nn.Linear(2, 2)
    with init_empty_weights(backend="torch"):
        model = nn.Sequential(real, nn.Linear(2, 2))
        nn.init.normal_(real.weight, 100)
        model[1].bias.data.copy_(real.bias)
    assert real.weight.min() > 90
    assert torch.equal(materialize(model, seed=0)[1].bias, real.bias)


def test_a_forward_pass_in_the_block_builds_lazy_layers_and_updates_statistics():
    def build():
        model = nn.Sequential(nn.LazyLinear(3), nn.BatchNorm1d(3, momentum=1.0))
        model(torch.ones(2, 5))
        return model

    linear, norm = deferred(build)
    assert type(linear) is nn.Linear
    torch.testing.assert_close(norm.running_mean, linear(torch.ones(5)))


def test_a_model_can_be_copied_looked_at_and_filled_in_its_block():
    with init_empty_weights(backend="torch"):
        first = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).to("cpu", torch.float64)
        second = copy.deepcopy(first)
        assert "uniform" in str(summary(second))
        materialize(first, seed=0)
    torch.testing.assert_close(materialize(second, seed=0).state_dict(), first.state_dict())


def test_overlapping_threads_leave_no_flag_set():
    entered, left = threading.Event(), threading.Event()

    def other():
        with init_empty_weights(backend="torch"):
            entered.set()
            left.wait()

    thread = threading.Thread(target=other)
    with init_empty_weights(backend="torch"):
        thread.start()
        entered.wait()
    left.set()
    thread.join()
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


def test_no_weight_is_allocated_even_for_a_moment():
    n = 1 << 20  # Any of these would need 4 TiB.
    with init_empty_weights(backend="torch"):
        makers = [
            lambda: torch.randn(n, n) * 0.02,
            lambda: torch.Tensor(n, n).zero_(),
            lambda: torch.arange(16.0).repeat(n, n // 16).log(),
            lambda: torch.tensor([1.0]).expand(n, n).clone(),
            lambda: nn.init.orthogonal_(torch.empty(n, n, device="cpu")),
        ]
        assert all(Holder(make).w.shape == (n, n) for make in makers)


def test_the_first_block_does_not_import_the_compiler():
    program = """if True:
        import sys, torch, hyperinit
        with hyperinit.init_empty_weights():
            model = torch.nn.Transformer(8, 2, 1, 1, 8, batch_first=True)
            model.register_buffer("rotary", 1 / 1e4 ** (torch.arange(0, 8, 2).float() / 8))
        hyperinit.materialize(model)
        assert not {"torch._dynamo", "sympy"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_row_that_comes_from_the_one_before_takes_one_step(monkeypatch):
    def decay(weight):
        for row in range(199):
            weight[row + 1] = weight[row] * 0.9

    with init_empty_weights():
        model = Holder(lambda: torch.randn(200, 4), decay)
    monkeypatch.setitem(kinds._OPERATIONS, "mul", multiply := mock.Mock(wraps=np.multiply))
    weight = materialize(model, seed=0).w
    assert torch.equal(weight[1:], weight[:-1] * 0.9)
    assert multiply.call_count == 199


def test_a_tensor_may_grow_by_a_thousand_joins():
    def grown():
        rows = torch.randn(1, 4)
        for number in range(1200):
            rows = torch.cat([rows, torch.full((1, 4), float(number))])
        return rows

    with init_empty_weights():
        model = Holder(grown)
    assert materialize(model, seed=0).w[1:, 0].tolist() == list(range(1200))


def test_a_chain_that_is_too_deep_is_refused_by_name():
    def turned():
        values = torch.randn(2, 2)
        for _ in range(400):
            values = (values * 0.5).T
        return values

    with init_empty_weights():
        model = Holder(turned)
    with pytest.raises(HyperinitError, match="'w' comes from a chain"):
        materialize(model, seed=0)
    assert model.w.is_meta

"""Tensor code in a constructor gives what it gives plainly."""

import copy

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn import initializer as init

import hyperinit
from hyperinit import HyperinitError, HyperinitWarning
from hyperinit.core.recipes.kinds import is_portable
from tests.platforms.paddle.models import built, deferred, holding, recipes, values

START = np.arange(24, dtype="float32").reshape(4, 6) / 7


def ramp(*shape):
    return np.arange(np.prod(shape), dtype="float32").reshape(shape) / 3 + 100


def t(*shape):
    return paddle.to_tensor(ramp(*shape))


def run(code, w):
    names = {"paddle": paddle, "init": init, "nn": nn, "copy": copy, "ramp": ramp, "t": t}
    with paddle.no_grad():
        exec(code, names | {"w": w})


# Whether these reach `w` is Paddle's choice: some write to a copy, or give a view new memory.
WRITES = """
w.set_value(ramp(4, 6))
w.set_value(w * 0.3)
w.set_value(w.numpy() * 2)
w.data.set_value(t(4, 6))
w[1].set_value(ramp(6))
w[:, 1].set_value(t(4))
w.copy_(t(4, 6))
w.copy_(t(3))
w[1:3, ::2].copy_(t(2, 3))
paddle.assign(t(4, 6), w)
paddle.assign(ramp(4, 6), w)
paddle.assign(t(4), w[:, 2])
w.data = t(2, 2)
x = paddle.zeros([3]); w.data = x; x.fill_(4)
x = paddle.zeros([4, 6]); w.set_value(x); x.fill_(4)
w.get_tensor().set(ramp(4, 6), paddle.CPUPlace())
w.get_tensor().set(ramp(4, 6), paddle.CPUPlace()); w.scale_(2)
t(4, 6)._share_underline_tensor_to(w)
w.zero_()
w.data.fill_(0.3)
w.detach()[2].zero_()
w.T[1].fill_(2)
w.T.reshape([-1])[3:9].zero_()
w.reshape([-1])[3:9].zero_()
w.reshape([2, 2, 6])[:, 1, 2:].zero_()
w.unsqueeze(0).flatten(1)[0, ::5].zero_()
w[::-1, ::2][0].zero_()
w[[0, 2]].zero_()
w[paddle.to_tensor(1)].zero_()
w.chunk(3, 1)[1].zero_()
w.unbind(0)[1].zero_()
w.expand([2, 4, 6])[0].zero_()
w.diagonal().fill_(5)
w.view("int32")[1].fill_(0)
w.clone().zero_()
w.cast("float32").zero_()
w.astype("float32").zero_()
w.contiguous().zero_()
w.T.contiguous().zero_()
copy.deepcopy(w).zero_()
x = w.T; w.scale_(3); w.set_value(x.reshape([4, 6]))
x = w * 1; w.zero_(); w.add_(x)
w[2] = 0.1
w[-1, 1:] = t(5)
w[..., None, 2] = t(4, 1)
w[:, 0] = ramp(4)
w[1] = w[2]
w[[0, 3]] = 1.5
w[w > 1] = -1
w[::-1] = t(4, 6)
w[0] = paddle.arange(6)
w[1:1] = 3
w.scale_(0.3, 0.1)
w.scale_(0.3, 0.1, False)
w.data.multiply_(t(6))
w.subtract_(t(4, 1)).divide_(t(6))
w.clip_(0.5, 2)
w.exp_()
w.fill_diagonal_(1)
w.tril_()
w.set_value(paddle.tril(w) + paddle.tensor.math.exp(w))
w.set_value((1 - w) / 3 + 2 ** w - -w)
w.set_value(w @ t(6, 6))
w.set_value(paddle.concat([w[2:], t(2, 6)]))
w.set_value(paddle.stack([w[:, 0]] * 6, axis=-1))
w.set_value(paddle.ones_like(w) / w.numel().astype("float32"))
w[:, :4] = paddle.linalg.inv(w[:, :4] + paddle.eye(4) * 9)
w[:, :4] = paddle.linalg.cholesky(w @ w.T + paddle.diag(w[:, 5] * 9))
w[0, :2] = w[w > 3]
w[0, :2] = paddle.topk(w.flatten(), 2)[1].astype("float32")
w.fill_(float(w[1, 1]) + w.item(3) + int(w.sum()) + bool(w[0, 1]))
paddle.add(t(4, 6), t(6), out=w)
w[0] = len({x.data_ptr() for x in [w, w.data, w[1], w.clone()]})
w.reshape_([6, 4]); w[1] = 0
w.data.reshape_([6, 4]); w[1] = 0
x = w[1:]; x.unsqueeze_(0); x[0, 1] = 0
x = w.T; x.reshape_([24]); x[:5] = 0; w.add_(x.reshape([4, 6]))
x = w[1:]; x.transpose_([1, 0]); x[1] = 0
w.set_value(paddle.to_tensor(w).cast("float16").cast("float32"))
w.set_value(w.to("float64").to("float32") + paddle.ones([6], device=w.place))
w.fill_(0.3); w.scale_(0.7); w.set_value(w / 3)
init.Constant(3)(w[:, 1])
init.Normal()(w.data)
init.Uniform()(w[0])
init.Assign(ramp(4, 6))(w.data)
init.Assign(ramp(2, 2))(w)
x = w.T; init.Assign(ramp(4, 6))(w); w.set_value(x.T + 1)
w.set_value(w.tril().to_sparse_coo(2).to_dense() + t(4, 6).to_sparse_coo(2).to_dense())
nn.init.eye_(w)
nn.init.ones_(w)
x = paddle.zeros([4, 6]); x[1].copy_(w[2]); w.set_value(x)
x = t(4, 6); y = x.T; x.data[0] = w[3]; w.set_value(y.T)
x = t(24)[6:]; y = x[:6]; y.add_(w[1]); w[:3] = x.reshape([3, 6])
x = paddle.ones([300, 300]); x[1] = 5; w.set_value(x[:4, :6])
x = paddle.empty([4, 6]); x.fill_(2); w.add_(x)
""".strip().splitlines()


@pytest.mark.parametrize("code", WRITES)
def test_a_write_gives_the_very_values_of_plain_construction(code):
    def build():
        weight = paddle.create_parameter([4, 6], "float32", default_initializer=init.Assign(START))
        run(code, weight)
        return holding(weight=weight)

    np.testing.assert_array_equal(values(built(build).weight), values(build().weight), strict=True)


def drawn(code):
    weight = paddle.create_parameter([64, 48], "float32", default_initializer=init.Normal())
    run(code, weight)
    return holding(weight=weight)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("w.scale_(0.25)", lambda w: w * 0.25),
        ("w.set_value(w * 0.02 + 1)", lambda w: w * np.float32(0.02) + 1),
        ("w.set_value(1 - w / 4)", lambda w: 1 - w / 4),
        ("w.data.clip_(-1, 0.5)", lambda w: w.clip(-1, 0.5)),
        ("w.clip_(min=0)", lambda w: w.clip(0)),
        ("w.multiply_(t(48))", lambda w: w * ramp(48)),
        ("w[7] = 0", lambda w: w * (np.arange(64) != 7)[:, None]),
        ("w.T[:24].scale_(2)", lambda w: np.hstack([w[:, :24] * 2, w[:, 24:]])),
        ("w.set_value(paddle.concat([w[32:], w[:32]]))", lambda w: np.roll(w, 32, 0)),
        ("w.normal_()", lambda w: w),
        ("w.set_value(paddle.randn([64, 48]))", lambda w: w),
        ("w.set_value(paddle.randn_like(w))", lambda w: w),
        ("w.set_value(paddle.normal(0.0, 1.0, [64, 48]))", lambda w: w),
        ("w.data = paddle.zeros([64, 48]).normal_()", lambda w: w),
        ("w.data = paddle.Tensor(64, 48).normal_()", lambda w: w),
        ("w.data = nn.Parameter(paddle.randn([64, 48]))", lambda w: w),
        ("x = paddle.zeros([64, 48]); x.data.normal_(); w.copy_(x)", lambda w: w),
    ],
)
def test_common_writes_to_a_draw_are_portable_and_exact(code, expected):
    model = deferred(lambda: drawn(code))
    assert is_portable(recipes(model)["weight"])
    reference = values(built(lambda: drawn("")).weight)
    hyperinit.materialize(model, seed=0)
    np.testing.assert_array_equal(values(model.weight), expected(reference))


@pytest.mark.parametrize(
    "code",
    [
        "w.uniform_(-2, 3)",
        "w.set_value(paddle.rand([64, 48]))",
        "w.exponential_(2.0)",
        "w.bernoulli_(0.3)",
        "w.log_normal_(0.0, 0.5)",
        "w.set_value(paddle.bernoulli(paddle.full([64, 48], 0.3)))",
        "w.set_value(paddle.poisson(paddle.full([64, 48], 3.0)))",
        "w.set_value(paddle.randint(0, 9, [64, 48]).astype('float32'))",
        "w.set_value(w[paddle.randperm(64)].tanh())",
        "w.set_value(nn.functional.dropout(w, 0.4))",
        "w.uniform_(-0.9, 0.9).erfinv_().scale_(0.5)",
    ],
)
def test_any_randomness_follows_the_seed_and_leaves_the_generator_alone(code):
    from scipy import stats

    paddle.seed(1)
    plain = values(drawn(code).weight)
    paddle.seed(2)
    first, again, other = (values(built(lambda: drawn(code), seed=s).weight) for s in (0, 0, 1))
    after = paddle.rand([3]).tolist()
    paddle.seed(2)
    assert after == paddle.rand([3]).tolist()
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)
    assert stats.ks_2samp(first.ravel(), plain.ravel(), method="asymp").pvalue > 1e-4


@pytest.mark.parametrize(
    "code",
    ["w.set_value(ramp(2, 2))", "w.set_value(w.cast('float64'))", "w[9] = 0", "w.add_(t(5))"],
)
def test_what_paddle_refuses_is_refused(code):
    def build():
        run(code, paddle.create_parameter([4, 6], "float32"))

    with pytest.raises((AssertionError, IndexError, ValueError)) as plainly:
        build()
    with pytest.raises(plainly.type):
        deferred(build)


def test_tensors_without_randomness_are_real_afterwards_and_still_share_memory():
    with hyperinit.init_empty_weights(backend="paddle"):
        large = paddle.ones([400, 400])
        row, mask, scratch = large[3], paddle.tril(large), paddle.empty([2]).fill_(3)
    assert (mask.sum().item(), scratch.tolist()) == (400 * 401 / 2, [3, 3])
    row.zero_()
    assert large.sum().item() == 399 * 400


def test_a_tensor_that_comes_from_a_parameter_or_from_randomness_waits():
    def build():
        layer = nn.Linear(3, 2)
        layer.twice, layer.noise = layer.weight * 2, paddle.randn([4])
        layer.kept = {"rows": [layer.weight[1]]}
        return layer

    layer = deferred(build)
    assert set(recipes(layer)) == {"weight", "bias", "twice", "noise", "kept.rows.0"}
    hyperinit.materialize(layer, seed=0)
    np.testing.assert_array_equal(values(layer.twice), values(layer.weight) * 2)
    np.testing.assert_array_equal(values(layer.kept["rows"][0]), values(layer.weight)[1])
    assert (layer.twice.stop_gradient, layer.noise.stop_gradient) == (False, True)


def test_a_random_value_that_was_read_is_kept():
    def build():
        layer = nn.Linear(3, 2)
        layer.seen = layer.weight.numpy()
        return layer

    with pytest.warns(HyperinitWarning, match="read a random value"):
        layer = built(build)
    np.testing.assert_array_equal(values(layer.weight), layer.seen)


def test_a_tensor_from_before_the_block_is_written_for_real():
    real = nn.Linear(3, 2)
    before = values(real.weight)
    with hyperinit.init_empty_weights(backend="paddle"), paddle.no_grad():
        with pytest.warns(HyperinitWarning, match="seed has no effect"):
            init.Uniform(5, 6)(real.weight)
        with pytest.warns(HyperinitWarning, match="seed has no effect"):
            real.bias[:1].uniform_(7, 8)
    assert (values(real.weight) > before).all()
    assert real.bias.tolist() == [pytest.approx(7.5, abs=0.5), 0]


def test_a_buffer_from_before_the_block_is_deferred_as_a_copy():
    table = t(3)
    model = deferred(lambda: holding(first=table, second=table), include_buffers=True)
    assert model.first is model.second
    assert set(recipes(model)) == {"first", "second"}
    assert hyperinit.materialize(model).first.tolist() == table.tolist() == ramp(3).tolist()


def test_a_forward_pass_in_the_block_is_recorded():
    def build():
        model = nn.Sequential(nn.Linear(6, 3, init.Assign(ramp(6, 3))), nn.BatchNorm1D(3))
        model.width = model(t(4, 6)).shape[1]
        return model

    model, plain = built(build), build()
    assert model.width == 3
    np.testing.assert_array_equal(values(model[1]._mean), values(plain[1]._mean))


def test_an_empty_vector_can_be_deferred():
    def build():
        model = holding(head=nn.Linear(4, 0), rnn=nn.LSTM(6, 3))
        model.eval()  # The recurrent operator then returns an empty state for its dropout.
        model.width = model.rnn(t(1, 2, 6))[0].shape[2]
        return model

    model = built(build)
    assert (model.width, model.head.bias.shape) == (3, [0])


def test_memory_that_was_never_written_becomes_zeros():
    with pytest.warns(HyperinitWarning, match="never wrote all of 'weight'"):
        model = built(lambda: holding(weight=nn.Parameter(paddle.empty([2, 2]))))
    assert model.weight.tolist() == [[0, 0], [0, 0]]


def test_a_write_outside_a_block_is_refused_until_it_is_made_inside_one():
    layer = deferred(lambda: nn.Linear(3, 2))
    layer.weight.set_value(ramp(3, 2))
    with pytest.raises(HyperinitError, match="'weight' was written outside"):
        hyperinit.materialize(layer, seed=0)
    with hyperinit.init_empty_weights(backend="paddle"):
        layer.weight.set_value(ramp(3, 2) * 2)
    assert hyperinit.materialize(layer, seed=0).weight.tolist() == (ramp(3, 2) * 2).tolist()

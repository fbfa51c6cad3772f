"""Each framework loads what each one's own writer saved, and computes the same."""

import functools
from contextlib import suppress

import numpy as np
import pytest

from hyperinit import HyperinitError, Mesh, Shard, ShardPlan, init_empty_weights, load

TOKENS = np.array([[1, 9, 4, 4, 0], [7, 0, 2, 3, 8]])
WIDTH = 5  # also the length, so that every shape is square and gives no hint


class Torch:
    file = "model.pt"

    def build(self):
        from torch import nn

        return nn.Sequential(
            nn.Embedding(10, WIDTH),
            nn.Conv1d(WIDTH, WIDTH, 3, padding=1),
            nn.BatchNorm1d(WIDTH),
            nn.PReLU(WIDTH),
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, WIDTH),
            nn.Linear(WIDTH, 3),
        ).eval()

    def tensors(self, model):
        return model.state_dict()

    def assign(self, tensor, values):
        tensor.copy_(tensor.new_tensor(values))

    def save(self, model, path):
        import torch

        torch.save(model.state_dict(), path)

    def run(self, model):
        import torch

        return model(torch.tensor(TOKENS)).detach().numpy()


class Paddle:
    file = "model.pdparams"

    def build(self):
        from paddle import nn

        model = nn.Sequential(
            nn.Embedding(10, WIDTH),
            nn.Conv1D(WIDTH, WIDTH, 3, padding=1),
            nn.BatchNorm1D(WIDTH),
            nn.PReLU(WIDTH),
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, WIDTH),
            nn.Linear(WIDTH, 3),
        )
        model.eval()
        return model

    def tensors(self, model):
        return model.state_dict()

    def assign(self, tensor, values):
        tensor.set_value(values)

    def save(self, model, path):
        import paddle

        paddle.save(model.state_dict(), str(path))

    def run(self, model):
        import paddle

        return model(paddle.to_tensor(TOKENS)).numpy()


class MindSpore:
    file = "model.ckpt"

    def build(self):
        from mindspore import nn

        return nn.SequentialCell(
            nn.Embedding(10, WIDTH),
            nn.Conv1d(WIDTH, WIDTH, 3, pad_mode="pad", padding=1, has_bias=True),
            nn.BatchNorm1d(WIDTH),
            nn.PReLU(WIDTH),
            nn.LayerNorm([WIDTH], epsilon=1e-5),
            nn.Dense(WIDTH, WIDTH),
            nn.Dense(WIDTH, 3),
        ).set_train(False)

    def tensors(self, model):
        return model.parameters_dict()

    def assign(self, tensor, values):
        import mindspore

        tensor.set_data(mindspore.Tensor(values))

    def save(self, model, path):
        import mindspore

        mindspore.save_checkpoint(model, str(path))

    def run(self, model):
        from mindspore import Tensor, ops

        with suppress(SystemError):  # With NumPy 2, a process's first operation raises.
            ops.mul(Tensor([1.0]), 2)
        return model(Tensor(TOKENS)).asnumpy()


FRAMEWORKS = {"torch": Torch(), "paddle": Paddle(), "mindspore": MindSpore()}
PAIRS = [
    pytest.param(saver, loader, marks=pytest.mark.backend(*{saver, loader}))
    for saver in FRAMEWORKS
    for loader in FRAMEWORKS
]


@functools.cache
def trained(name):
    """A model with no tensor at its initial value, and its output."""
    framework, random = FRAMEWORKS[name], np.random.default_rng(0)
    model = framework.build()
    for key, tensor in framework.tensors(model).items():
        values = random.uniform(0.5 if "var" in key else -1, 1, tuple(tensor.shape))
        framework.assign(tensor, values.astype("float32"))
    return model, framework.run(model)


@pytest.mark.parametrize(("saver", "loader"), PAIRS)
def test_a_checkpoint_of_any_framework_gives_the_same_outputs(saver, loader, tmp_path):
    saved, expected = trained(saver)
    FRAMEWORKS[saver].save(saved, tmp_path / FRAMEWORKS[saver].file)
    framework = FRAMEWORKS[loader]
    for checkpoint in (tmp_path, FRAMEWORKS[saver].tensors(saved)):
        models = [framework.build()]
        for include_buffers in (False, True):
            with init_empty_weights(include_buffers):
                models.append(framework.build())
        for model in models:
            report = load(model, checkpoint, unexpected="error", mmap=model is models[-1])
            assert report.missing == report.initialized == []
            np.testing.assert_allclose(framework.run(model), expected, atol=1e-5)


@pytest.mark.backend("torch", "paddle")
def test_a_plan_splits_the_models_dimensions_not_the_files(tmp_path):
    saved, _ = trained("torch")
    FRAMEWORKS["torch"].save(saved, tmp_path / "model.pt")
    with init_empty_weights():
        model = FRAMEWORKS["paddle"].build()
    load(model, tmp_path, plan=ShardPlan(Mesh(tp=2), {"5.weight": Shard(0)}, 1))
    np.testing.assert_array_equal(model[5].weight.numpy(), saved[5].weight.detach().numpy().T[3:])


@pytest.mark.backend("paddle")
def test_paddle_must_be_told_who_saved_a_square_weight():
    saved, expected = trained("paddle")
    arrays = {name: tensor.numpy() for name, tensor in saved.state_dict().items()}
    model = FRAMEWORKS["paddle"].build()
    with pytest.raises(HyperinitError, match=r"'5\.weight' is a square.*saved_by="):
        load(model, arrays)
    load(model, arrays, saved_by="paddle")
    np.testing.assert_array_equal(FRAMEWORKS["paddle"].run(model), expected)


@pytest.mark.backend("mindspore")
def test_mindspore_loads_by_parameter_name_where_that_is_not_the_path(tmp_path):
    import mindspore

    def build():
        model = FRAMEWORKS["mindspore"].build()
        for number, parameter in enumerate(model.get_parameters()):
            parameter.name = f"p{number}"
        return model

    saved = build()
    mindspore.save_checkpoint(saved, str(tmp_path / "model.ckpt"))
    with init_empty_weights():
        model = build()
    load(model, tmp_path)
    run = FRAMEWORKS["mindspore"].run
    np.testing.assert_array_equal(run(model), run(saved))


def normed(framework, inputs):
    """A layer norm over two dimensions, and weight norm over each output."""
    if framework == "torch":
        from torch import nn

        convolution = nn.utils.weight_norm(nn.Conv1d(3, 3, 1))
        linear = nn.utils.weight_norm(nn.Linear(inputs, 2))
        return nn.Sequential(nn.LayerNorm((3, inputs)), convolution, linear)
    from paddle import nn

    convolution = nn.utils.weight_norm(nn.Conv1D(3, 3, 1))
    linear = nn.utils.weight_norm(nn.Linear(inputs, 2), dim=1)
    return nn.Sequential(nn.LayerNorm((3, inputs)), convolution, linear)


@pytest.mark.backend("torch", "paddle")
@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
@pytest.mark.parametrize(("saver", "loader"), [("torch", "paddle"), ("paddle", "torch")])
def test_norms_that_paddle_keeps_flat_are_reshaped(saver, loader):
    import paddle
    import torch

    random, convert = np.random.default_rng(0), {"torch": torch.tensor, "paddle": paddle.to_tensor}
    saved, model = normed(saver, 5), normed(loader, 5)
    for tensor in saved.state_dict().values():
        FRAMEWORKS[saver].assign(tensor, random.uniform(0.5, 2, tuple(tensor.shape)).astype("f4"))
    load(model, saved.state_dict())
    data = random.normal(size=(2, 3, 5)).astype("f4")
    outputs = [each(convert[name](data)) for name, each in ((saver, saved), (loader, model))]
    np.testing.assert_allclose(*(each.detach().numpy() for each in outputs), atol=1e-4)
    with pytest.raises(HyperinitError, match=r"'2\.weight_g' has the norms of a square matrix"):
        load(normed(loader, 2), normed(saver, 2).state_dict())

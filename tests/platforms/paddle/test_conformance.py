import paddle
from paddle import nn

from hyperinit.testing import ConformanceSuite


class TestPaddle(ConformanceSuite):
    backend = "paddle"

    def model(self):
        return nn.Layer()

    def parameter(self, shape, initializer):
        fill = {
            "constant": nn.initializer.Constant(0.25),
            "uniform": nn.initializer.Uniform(-1, 3),
            "normal": nn.initializer.Normal(1, 2),
            "truncated_normal": nn.initializer.TruncatedNormal(1, 0.5, 0, 2),
            "xavier_uniform": nn.initializer.XavierUniform(),
            "orthogonal": nn.initializer.Orthogonal(),
        }[initializer]
        return paddle.create_parameter(shape, "float32", default_initializer=fill)

    def add_buffer(self, model, name, values):
        model.register_buffer(name, paddle.to_tensor(values))

    def linear(self, inputs, outputs):
        return nn.Linear(inputs, outputs)

    def batch_norm(self, features):
        return nn.BatchNorm1D(features)

    def forward(self, layer, inputs):
        return layer(paddle.to_tensor(inputs))

    def to_numpy(self, tensor):
        return tensor.numpy()

    def assign(self, tensor, values):
        tensor.set_value(values)

    def multiply(self, tensor, factor):
        return tensor * factor

    def seed(self, seed):
        paddle.seed(seed)

import mindspore
from mindspore import Parameter, Tensor, nn
from mindspore.common import initializer as init

from hyperinit.testing import ConformanceSuite


class TestMindSpore(ConformanceSuite):
    backend = "mindspore"

    def model(self):
        return nn.Cell()

    def parameter(self, shape, initializer):
        if initializer == "uniform":  # MindSpore's is centred on zero.
            return Parameter(init.initializer(init.Uniform(2), shape).init_data() + 1)
        fill = {
            "constant": init.Constant(0.25),
            "normal": init.Normal(sigma=2, mean=1),
            "truncated_normal": init.TruncatedNormal(sigma=0.5, mean=1, a=0, b=2),
            "xavier_uniform": init.XavierUniform(),
            "orthogonal": init.Orthogonal(),
        }[initializer]
        return Parameter(init.initializer(fill, shape))

    def add_buffer(self, model, name, values):
        model.register_buffer(name, Tensor(values))

    def linear(self, inputs, outputs):
        return nn.Dense(inputs, outputs)

    def batch_norm(self, features):
        return nn.BatchNorm1d(features)

    def forward(self, layer, inputs):
        return layer(Tensor(inputs))

    def to_numpy(self, tensor):
        return tensor.asnumpy()

    def assign(self, tensor, values):
        tensor.set_data(Tensor(values))

    def multiply(self, tensor, factor):
        return tensor * factor

    def seed(self, seed):
        mindspore.set_seed(seed)

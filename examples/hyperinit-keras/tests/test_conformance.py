from typing import ClassVar

import keras
from keras import initializers

from hyperinit.testing import ConformanceSuite

BY_SAVING = "Keras copies a model by saving it, which needs its values."


class TestKeras(ConformanceSuite):
    backend = "keras"
    limits: ClassVar = {
        "test_a_deep_copy_keeps_its_recipes": BY_SAVING,
        "test_layers_made_as_deep_copies_start_equal": BY_SAVING,
        "test_a_tied_tensor_keeps_its_values_when_its_first_holder_is_deleted": (
            "A Keras model goes on tracking a deleted layer."
        ),
    }

    def model(self):
        return keras.Layer()

    def parameter(self, shape, initializer):
        special = {
            "constant": initializers.Constant(0.25),
            "uniform": initializers.RandomUniform(-1, 3),
            "normal": initializers.RandomNormal(1, 2),
            "truncated_normal": initializers.TruncatedNormal(1, 0.5),
            "xavier_uniform": "glorot_uniform",
        }
        return keras.Layer().add_weight(shape, special.get(initializer, initializer))

    def add_buffer(self, model, name, values):
        setattr(
            model, name, model.add_weight(values.shape, lambda *_, **__: values, trainable=False)
        )

    def linear(self, inputs, outputs):
        return built(keras.layers.Dense(outputs), inputs)

    def batch_norm(self, features):
        return built(keras.layers.BatchNormalization(), features)

    def forward(self, layer, inputs):
        return layer(inputs)

    def to_numpy(self, tensor):
        return keras.ops.convert_to_numpy(tensor)

    def seed(self, seed):
        keras.utils.set_random_seed(seed)

    def assign(self, tensor, values):
        tensor.assign(values)

    def multiply(self, tensor, factor):
        return tensor * factor


def built(layer, features):
    layer.build((None, features))
    return layer

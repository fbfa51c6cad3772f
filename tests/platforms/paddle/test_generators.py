import numpy as np
import paddle
import pytest

from hyperinit import HyperinitWarning, init_empty_weights

WAYS = {
    "Assign": lambda array: paddle.nn.Linear(2, 2, paddle.nn.initializer.Assign(array)),
    "set_value": lambda array: paddle.nn.Linear(2, 2).weight.set_value(array),
    "to_tensor": paddle.to_tensor,
}


@pytest.mark.parametrize("way", WAYS)
def test_values_from_numpys_generator_draw_a_warning(way):
    with init_empty_weights(backend="paddle"):
        WAYS[way](np.ones((2, 2), "float32"))
        with pytest.warns(HyperinitWarning, match="NumPy's generator"):
            WAYS[way](np.random.rand(2, 2).astype("float32"))

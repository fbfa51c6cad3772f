"""Load hooks on MindSpore, whose oracle is its ``load_state_dict``, and their like on Paddle."""

import numpy as np
import pytest

from hyperinit import HyperinitWarning, init_empty_weights, load, materialize


@pytest.mark.backend("mindspore")
@pytest.mark.parametrize("defer", [False, True])
def test_mindspore(defer):
    from mindspore import Tensor, nn

    def double_the_old_name(cell, state, prefix, *_):
        state[prefix + "weight"] = state.pop(prefix + "half") * 2

    class Layer(nn.Dense):
        def __init__(self):
            super().__init__(2, 3)
            self.seen = {}
            self.register_load_state_dict_pre_hook(double_the_old_name)
            self.register_load_state_dict_post_hook(
                lambda cell, _: cell.seen.update(bias=cell.bias.asnumpy().tolist())
            )

        def _load_from_state_dict(self, *arguments):
            super()._load_from_state_dict(*arguments)
            self.seen["weight"] = self.weight.asnumpy().tolist()

        def set_extra_state(self, state):
            self.seen.update(state)

    values = np.arange(6, dtype="f4").reshape(3, 2)
    state = {
        "0.half": Tensor(values),
        "0.bias": Tensor(values[:, 0]),
        "0._extra_state": {"gain": 8},
    }
    oracle = nn.SequentialCell(Layer())
    oracle.load_state_dict(state)
    with init_empty_weights():
        model = nn.SequentialCell(Layer())
    load(model, state, defer=defer, unexpected="error")
    materialize(model)
    assert model[0].seen == oracle[0].seen
    assert model[0].seen.keys() == {"weight", "bias", "gain"}
    np.testing.assert_array_equal(model[0].weight.asnumpy(), 2 * values)


@pytest.mark.backend("paddle")
def test_paddle_warns_of_a_loader_that_is_not_called():
    import paddle

    class Model(paddle.nn.Linear):
        def set_state_dict(self, state_dict, use_structured_name=True):
            return super().set_state_dict({key: 2 * each for key, each in state_dict.items()})

    with pytest.warns(HyperinitWarning, match="Model has a set_state_dict of its own"):
        load(Model(2, 3), paddle.nn.Linear(2, 3).state_dict())

"""PyTorch's operators on stored tensors, against the same operators on real ones."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import hyperinit
from hyperinit.checkpoint.stored.tensors import recipe_of
from hyperinit.core.recipes.kinds import is_portable
from hyperinit.libraries.lazy_torch import run_rule

pytestmark = pytest.mark.backend("torch")

MOVES = {
    "stack": lambda a, b: torch.stack([a, b], -1),
    "cat": lambda a, b: torch.cat([a[:, 1:], b, a.new_zeros(4, 1, 2)], 1),
    "chunk": lambda a, b: a.chunk(4, -2)[-1].contiguous(),
    "split": lambda a, b: b.split([1, 3])[1],
    "unbind": lambda a, b: a.unbind(1)[2].T,
    "squeeze": lambda a, b: a[:1, 2:3].squeeze(1).unsqueeze(-1).squeeze(),
    "interleave": lambda a, b: a.view(4, 3, 2, 2).transpose(1, 2).reshape(4, -1)[-1, ::2],
    "permute": lambda a, b: a.permute(2, 0, 1).flatten(0, 1).double(),
}
OTHERS = {"sum": lambda a, b: a + b.exp(), "index": lambda a, b: a[:, [0, 3]]}


@pytest.mark.parametrize("name", [*MOVES, *OTHERS])
def test_a_rule_gives_what_it_gives_on_real_tensors(name, tmp_path):
    function = (MOVES | OTHERS)[name]
    real = {"a": torch.randn(4, 6, 2), "b": torch.randn(4, 6, 2)}
    save_file(real, tmp_path / "two.safetensors")
    stored = hyperinit.open_checkpoint(tmp_path / "two.safetensors")
    with hyperinit.init_empty_weights(backend="torch"):
        result = run_rule(lambda tensors: {"result": function(**tensors)}, stored)["result"]
    assert is_portable(recipe_of(result)) == (name in MOVES)
    np.testing.assert_array_equal(np.asarray(result), function(**real).numpy(), strict=True)

"""A sample of the sweep that compares whole models with plain construction."""

import pytest

from zoo import paddle_models
from zoo.compare import MATCH, compare

LAYERS = ["LSTM-bidirectional", "Transformer", "SpectralNorm", "spectral_norm", "PReLU", "Bilinear"]
LAYERS += ["Embedding-padding-last", "Conv2DTranspose", "BatchNorm", "compat.MultiheadAttention"]
MODELS = ["LeNet", "shufflenet_v2_x0_25"]


@pytest.fixture(scope="module")
def cases():
    families = paddle_models.FRAMEWORK.families.values()
    return {case.name: case for family in families for case in family()}


@pytest.mark.parametrize("name", LAYERS + MODELS)
def test_it_comes_out_as_plain_construction_builds_it(cases, name):
    result = compare(paddle_models.FRAMEWORK, cases[name])
    assert result.verdict == MATCH, result.details

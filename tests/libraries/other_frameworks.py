"""For the libraries of Paddle and MindSpore, which read what transformers saves."""

import subprocess
import sys
from pathlib import Path

import numpy as np

import hyperinit

SAVE = """
import sys
import transformers
from tests.libraries.small_models import TEXT, llama, moved, t5

models = {
    "llama": llama,
    "phi3": lambda: transformers.Phi3ForCausalLM(transformers.Phi3Config(**TEXT, pad_token_id=0)),
    "gemma3": lambda: transformers.Gemma3ForCausalLM(
        transformers.Gemma3TextConfig(**TEXT, head_dim=8)
    ),
    "t5": t5,
}
for name in sys.argv[2:]:
    moved(models[name]()).save_pretrained(f"{sys.argv[1]}/{name}")
"""


def saved_by_transformers(folder, *names):
    """In another process, since these libraries change how transformers imports."""
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-c", SAVE, folder, *names], cwd=root, check=True)
    return folder


def loaded(build, checkpoint, backend, **options):
    with hyperinit.init_empty_weights(backend=backend):
        model = build()
    hyperinit.load(model, checkpoint, **options)
    return model


def assert_same(model, expected):
    ours, theirs = model.state_dict(), expected.state_dict()
    assert list(ours) == list(theirs)
    for name, tensor in ours.items():
        np.testing.assert_array_equal(tensor.numpy(), theirs[name].numpy(), name, strict=True)

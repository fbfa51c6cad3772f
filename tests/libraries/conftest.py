"""Each module here imports the real library that it tests, and is left out where that is absent.

The Makefile names the modules for the libraries that have an environment of their own.
"""

import importlib.util

from tests.checkpoint.conftest import server  # noqa: F401

NEEDS = {
    "test_transformers.py": "transformers",
    "test_from_pretrained.py": "transformers",
    "test_published.py": "transformers",
    "test_peft.py": "peft",
    "test_diffusers.py": "diffusers",
    "test_lazy_torch.py": "torch",
    "test_paddlenlp.py": "paddlenlp",
    "test_paddleformers.py": "paddleformers",
    "test_mindone.py": "mindone",
}
collect_ignore = [name for name, library in NEEDS.items() if not importlib.util.find_spec(library)]

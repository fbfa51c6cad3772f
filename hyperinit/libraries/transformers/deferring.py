"""What the loaders of both versions share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from hyperinit.api.model_loading import LoadOptions, load_entries
from hyperinit.checkpoint.loading.planning import Policies
from hyperinit.checkpoint.loading.policies import Policy
from hyperinit.checkpoint.stored.tensors import StoredTensor
from hyperinit.core.errors import UsageError

Wrapper: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]


class OptionNeedsValues(UsageError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"from_pretrained cannot be deferred: {cause} needs the values.")
        self.cause = cause


def make_recipes(model: Any, tensors: Mapping[str, StoredTensor], dtype: object = None) -> None:
    """The library has matched the names, and initialises and reports the rest itself."""
    missing, mismatched = (
        Policy("missing", "skip", ["skip"]),
        Policy("mismatched", "error", ["error"]),
    )
    policies = Policies(missing, mismatched, "ignore")
    if tensors:
        options = LoadOptions(policies=policies, dtype=dtype, rename={}, defer=True, progress=False)
        load_entries(model, tensors, options)

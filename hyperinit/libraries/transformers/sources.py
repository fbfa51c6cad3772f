"""Which keys of a checkpoint a model's tensors are made of."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Source:
    """The keys that one or several of a model's tensors are made of."""

    converter: Any  # None for a single key that is only renamed
    patterns: dict[str, str | None] = field(default_factory=dict)  # the one that each key matched

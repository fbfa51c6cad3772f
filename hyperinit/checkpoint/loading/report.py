"""What a load did."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(kw_only=True, repr=False)
class LoadReport:
    """The outcome of `load`. A tied tensor is listed under each of its names.

    Attributes:
        loaded: Tensors that got values from the checkpoint.
        initialized: Missing or mismatched tensors that have their initial values, in all or part.
        missing: Tensors that the checkpoint lacks.
        mismatched: Tensors that it holds in another shape.
        unexpected: The checkpoint's names for which the model has no tensor.
        bytes_read: The bytes of tensors that this process read from files. Mapping reads none.
    """

    loaded: list[str] = field(default_factory=list)
    initialized: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    mismatched: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    bytes_read: int = 0

    def __repr__(self) -> str:
        counts = [f"{len(v)} {k}" for k, v in vars(self).items() if isinstance(v, list) and v]
        return f"<LoadReport: {', '.join([*counts, f'{self.bytes_read:,} bytes read'])}>"

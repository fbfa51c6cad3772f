"""Which rank holds what: boxes, specs and plans."""

# Release 0.1 pickled these classes under this package's name.
from hyperinit.core.layout.specs import Mesh, Partial, Replicate, Shard, TensorSpec

__all__ = ["Mesh", "Partial", "Replicate", "Shard", "TensorSpec"]

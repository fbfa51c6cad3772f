"""Build a model without its weights, shard it, then initialise or load only this rank's part."""

from hyperinit.core.errors import HyperinitError, HyperinitWarning

__all__ = ["HyperinitError", "HyperinitWarning"]

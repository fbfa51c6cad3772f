"""Filling: from a backend's description of a model to this rank's values."""

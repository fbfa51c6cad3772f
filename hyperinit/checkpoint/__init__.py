"""Checkpoints as lazy tensors: formats index their files, and only wanted ranges are read."""

"""Stored tensors, and what a checkpoint holds."""

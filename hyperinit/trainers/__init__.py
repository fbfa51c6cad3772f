"""Trainers that fill a deferred model at the right moment. Each module imports its own library."""

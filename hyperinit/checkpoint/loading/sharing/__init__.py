"""Reads in file order and in long runs: from slow storage, and once for all ranks that share."""

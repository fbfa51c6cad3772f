"""The random stream, and the kernel that computes it."""

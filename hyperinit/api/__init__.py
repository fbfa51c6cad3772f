"""Private. The functions that `hyperinit` exports: each joins a backend to the core."""

"""`load` for a training state: models, optimizers, schedulers and counters in nested containers."""

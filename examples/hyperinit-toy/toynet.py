"""A framework that has never heard of hyperinit. A model is anything with ``named_weights``."""

import numpy as np


class Weight:
    def __init__(self, shape, std):
        self.values = np.random.normal(0, std, shape).astype("float32")

    shape = property(lambda self: self.values.shape)
    dtype = property(lambda self: self.values.dtype)


class Stack:
    def __init__(self, width, depth):
        self.layers = [Weight((width, width), width**-0.5) for _ in range(depth)]

    def named_weights(self):
        return {f"layers.{number}": weight for number, weight in enumerate(self.layers)}

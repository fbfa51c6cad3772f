"""Runs a program, and reads the weights that it leaves."""

import hashlib
import math
import warnings

import numpy as np

import hyperinit
from tests.programs.generator import ATTRIBUTES, BUFFERS, CHILDREN, PARAMETERS


def run(program, words):
    """The model that a program builds. A warning of hyperinit's is an error."""

    def table(shape, start):
        values = np.arange(start, start + math.prod(shape), dtype="float32") * 37 % 101 / 50 - 0.99
        return words["from_numpy"](values.reshape(shape))

    variables = {"whole": lambda model: None, "table": table, **words}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", hyperinit.HyperinitWarning)
        exec(program, variables)
    return variables["m"]


def tensors(layer, path="m"):
    for leaf in (*PARAMETERS, *BUFFERS, *ATTRIBUTES):
        held = getattr(layer, leaf, None)
        while isinstance(held, list | tuple | dict):
            (held,) = held.values() if isinstance(held, dict) else held
        if held is not None:
            yield f"{path}.{leaf}", held
    for name in CHILDREN:
        if (child := getattr(layer, name, None)) is not None:
            yield from tensors(child, f"{path}.{name}")


def weights(program, words):
    """Every tensor of the model, in float32, which holds either half precision exactly."""
    return {path: words["to_numpy"](tensor) for path, tensor in tensors(run(program, words))}


def digest(data):
    return hashlib.sha256(data).hexdigest()[:12]


def weights_digest(program, words):
    found = weights(program, words).items()
    return digest(b"".join(f"{k}{v.shape}".encode() + v.astype("<f4").tobytes() for k, v in found))

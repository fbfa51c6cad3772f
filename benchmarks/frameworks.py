"""Contenders that must not import transformers. All but the first build the Llama's matrices."""

import importlib
from contextlib import nullcontext

import hyperinit
from benchmarks.llamas import matrix_shapes
from benchmarks.measure import clock


def first_block(library):
    import torch

    block = importlib.import_module(library).init_empty_weights
    with clock(), block():
        torch.nn.Embedding(8, 8)


def jax_normal():
    import jax

    def drawing(shape):
        return jax.jit(lambda key: 0.02 * jax.random.normal(key, shape)).lower(keys[0]).compile()

    shapes = matrix_shapes()
    keys = list(jax.random.split(jax.random.key(0), len(shapes)))
    compiled = {shape: drawing(shape) for shape in set(shapes)}
    with clock():
        jax.block_until_ready(
            [compiled[shape](key) for shape, key in zip(shapes, keys, strict=True)]
        )


def _paddle(shapes):
    from paddle import nn

    normal = nn.initializer.Normal(0, 0.02)
    return nn.LayerList([nn.Linear(*shape, normal, bias_attr=False) for shape in shapes])


def _mindspore(shapes):
    from mindspore import nn
    from mindspore.common.initializer import Normal

    return nn.CellList([nn.Dense(*shape, Normal(0.02), has_bias=False) for shape in shapes])


def matrices(framework, how):
    """``how`` is "plain", "materialize", or "defer", which takes two models' worth."""

    def build(shapes):
        with nullcontext() if how == "plain" else hyperinit.init_empty_weights(backend=framework):
            model = {"paddle": _paddle, "mindspore": _mindspore}[framework](shapes)
        return hyperinit.materialize(model, seed=0) if how == "materialize" else model

    build([(8, 8)])
    with clock():
        model = build(matrix_shapes() * (2 if how == "defer" else 1))
    assert len(model) >= len(matrix_shapes())

"""Randomness that a recipe cannot follow is never taken for the seed's in silence."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.random import RandomState, default_rng

from hyperinit import HyperinitWarning, init_on_device
from tests.conformance import test_recording
from tests.conformance.test_recording import filled, holding, same

f = test_recording.f


@pytest.mark.parametrize("generator", [default_rng, RandomState])
def test_values_from_an_unseeded_numpy_generator_draw_a_warning(f, generator):
    def weight(values):
        return holding(f, w=f.parameter(f.from_numpy(values.astype("float32"))))

    with f.block():
        np.random.seed(0)  # It asks whether its bit generator is of the class that is patched.
    with f.block():
        unseeded = generator()
        seeded = weight(generator(5).random(4))
        with pytest.warns(HyperinitWarning, match=r"default_rng\(\) without a seed"):
            weight(unseeded.random(4))
    assert f.to_numpy(filled(seeded).w) == pytest.approx(generator(5).random(4))
    assert np.random._generator.PCG64 is np.random.PCG64


def test_a_lone_random_number_draws_a_warning(f):
    def build(number):
        random.seed(1)
        with f.block():
            model = holding(f, w=f.parameter(f.full((3,), 1)))
            f.fill_(f.data(model.w), number())
        return f.to_numpy(filled(model).w)

    assert build(lambda: 3**-0.5) == pytest.approx(3**-0.5)
    assert build(lambda: random.choice([0.02, 0.02])) == pytest.approx(0.02)
    with pytest.warns(HyperinitWarning, match="Python's generator"):
        assert build(random.random) == pytest.approx(random.Random(1).random())


def seed_globally(f, seed):
    framework = sys.modules[f.name]
    getattr(framework, {"torch": "manual_seed", "paddle": "seed"}.get(f.name, "set_seed"))(seed)


@pytest.mark.filterwarnings("ignore:.*NumPy's generator")  # MindSpore seeds that too.
def test_a_layer_that_seeds_the_global_generator_is_told_how_to_keep_its_values(f):
    class Seeded(f.Layer):
        def __init__(self):
            super().__init__()
            seed_globally(f, 7)
            f.buffer(self, "table", f.rand((4,)))

    with f.block():
        seed_globally(f, 0)  # A script may.
        with init_on_device("cpu", backend=f.name):
            advised = Seeded()
        with pytest.warns(HyperinitWarning, match="seeded .* generator"):
            Seeded()
    assert same(f, advised.table, Seeded().table)


def with_borrowed_generator(f):
    """A model whose fill seeds a global generator, and a function that draws from that."""
    framework = sys.modules[f.name]
    if f.name != "mindspore":
        with f.block():
            model = holding(f, w=f.parameter(f.cast(framework.randperm(64), "float32")))
        return model, lambda count: f.rand((count,))

    class Laplace(framework.common.initializer.Initializer):
        def _initialize(self, array):
            array[...] = laplace(array.shape)

    def laplace(shape):
        return np.random.laplace(size=shape)

    with f.block():
        weight = f.parameter(framework.common.initializer.initializer(Laplace(), (64,)))
        return holding(f, w=weight), np.random.rand


def test_another_threads_draws_during_a_fill_draw_a_warning(f):
    alone, beside_idle, disturbed = (with_borrowed_generator(f)[0] for _ in range(3))
    draw, counts = with_borrowed_generator(f)[1], random.Random(0)
    filled(alone)
    with ThreadPoolExecutor(1) as other:

        def interrupt(frame, event, argument):
            module = frame.f_globals.get("__name__", "")
            if event == "call" and module.startswith(("hyperinit.platforms", __name__)):
                other.submit(draw, counts.randrange(1, 99)).result()

        other.submit(draw, 1).result()
        assert same(f, filled(beside_idle).w, alone.w)
        sys.setprofile(interrupt)
        try:
            with pytest.warns(HyperinitWarning, match="Another thread drew"):
                filled(disturbed)
        finally:
            sys.setprofile(None)

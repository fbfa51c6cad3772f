"""What must hold for every program. Each check raises if it does not."""

import contextlib

import numpy as np

from tests.programs.dialects import NUMPY, dialect
from tests.programs.running import run, tensors, weights

_DRAWS = ("randn", "rand", "truncated", "around")
_DRAWS_IN_PLACE = ("normal_", "uniform_")


def _noting_draws(words, drawn):
    """Words that keep a copy of each draw, which the model holds when it is filled."""

    def note(*tensors):
        drawn.extend(words["clone"](words["data"](each)) for each in tensors)

    def drawing(word):
        def draw(*arguments):
            note(result := words[word](*arguments))
            return result

        return draw

    def drawing_in_place(word):
        return lambda tensor, *numbers: (words[word](tensor, *numbers), note(tensor))

    def linear(size):
        layer = words["linear"](size)
        note(layer.weight, layer.bias)
        return layer

    def fill(model, **options):
        model.drawn = drawn
        words["fill"](model, **options)

    return {
        **words,
        **{word: drawing(word) for word in _DRAWS},
        **{word: drawing_in_place(word) for word in _DRAWS_IN_PLACE},
        "linear": linear,
        "fill": fill,
    }


def _repeating_draws(words, drawn):
    """Words for plain construction, in float32, where each draw gives the next of ``drawn``."""
    arrays = iter(drawn)

    def draw(*_):
        return words["from_numpy"](next(arrays))

    def draw_in_place(tensor, *_):
        words["copy_"](tensor, draw())

    def linear(size):
        layer = words["linear"](size)
        draw_in_place(words["data"](layer.weight))
        draw_in_place(words["data"](layer.bias))
        return layer

    return {
        **words,
        **dict.fromkeys(_DRAWS, draw),
        **dict.fromkeys(_DRAWS_IN_PLACE, draw_in_place),
        "linear": linear,
        "cast": lambda tensor, dtype: words["clone"](tensor),
        "block": lambda **_: contextlib.nullcontext(),
        "fill": lambda model, **_: None,
    }


def _assert_alike(found, expected, tolerance=0.0):
    for path, values in found.items():
        np.testing.assert_allclose(
            values, expected[path], tolerance, tolerance, False, err_msg=path, strict=True
        )


def _equals(program, words, plain):
    """Plain construction draws other bits than hyperinit, so it is handed ours."""
    model = run(program, _noting_draws(words, []))
    found = {path: words["to_numpy"](tensor) for path, tensor in tensors(model)}
    drawn = [words["to_numpy"](tensor) for tensor in model.drawn]
    expected = weights(program, _repeating_draws(plain, drawn))
    assert found.keys() == expected.keys()
    _assert_alike(found, expected, 0.05 if "float16" in program else 1e-4)


def equals_plain_construction(program, backend):
    # On MindSpore's CPU build, writes do not reach through views. NumPy's do.
    _equals(program, dialect(backend), NUMPY if backend == "mindspore" else dialect(backend))


def stage_equals_whole(program, backend):
    words = dialect(backend)
    building, _, rest = program.partition("whole(m)\n")
    *deletions, fill = rest.splitlines()
    if deletions:
        _assert_alike(weights(program, words), weights(building + fill, words))

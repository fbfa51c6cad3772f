"""What must hold for every program. Each check raises if it does not."""

import contextlib
import functools
import re

import numpy as np

from hyperinit import Mesh, Shard, ShardPlan
from tests.programs.dialects import NUMPY, dialect
from tests.programs.generator import PARAMETERS, Dice
from tests.programs.running import run, tensors, weights

_DRAWS = ("randn", "rand", "truncated", "around")
_DRAWS_IN_PLACE = ("normal_", "uniform_")
_WRITE = re.compile(r"^( *)(\w+_\(|data\().*", re.MULTILINE)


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
        wanted = np.asarray(expected[path])
        assert (values.shape, values.dtype) == (wanted.shape, wanted.dtype), path
        np.testing.assert_allclose(values, wanted, tolerance, tolerance, False, err_msg=path)


def _equals(program, words, plain):
    """Plain construction draws other bits than hyperinit, so it is handed ours."""
    model = run(program, _noting_draws(words, []))
    found = {path: words["to_numpy"](tensor) for path, tensor in tensors(model)}
    drawn = [words["to_numpy"](tensor) for tensor in model.drawn]
    expected = weights(program, _repeating_draws(plain, drawn))
    assert found.keys() == expected.keys()
    _assert_alike(found, expected, 0.05 if "float16" in program else 1e-4)


def equals_numpy(program, backend):
    _equals(program, dialect(backend), NUMPY)


def equals_plain_construction(program, backend):
    words = plain = dialect(backend)
    if backend == "mindspore":
        # Its CPU build writes through no view, so NumPy judges the writes, and MindSpore the rest.
        equals_numpy(program, backend)
        program = _WRITE.sub(r"\1pass", program)
        plain = words | {"data": lambda x: x, "copy_": lambda x, values: x.set_data(values)}
    _equals(program, words, plain)


def stage_equals_whole(program, backend):
    building, _, rest = program.partition("whole(m)\n")
    *deletions, fill = rest.splitlines()
    if deletions:
        # A view of a parameter takes its dtype, unless the stage has lost that parameter.
        fill = re.sub(r", dtype='\w+'", "", fill)
        stage = weights("\n".join([building, *deletions, fill]), dialect(backend))
        _assert_alike(stage, weights(building + fill, dialect(backend)))


def shard_equals_slice(program, backend):
    words, dice = dialect(backend), Dice(program.splitlines()[-1])  # Shrinking keeps that line.
    axis, rank = dice.pick([0, -1]), dice.below(3)
    plan = ShardPlan(Mesh(tp=3), {"*": Shard(axis)}, rank=rank)
    whole = weights(program := re.sub(r", stage=\d", "", program), words)
    if parameters := [path for path in whole if path.endswith(PARAMETERS)]:
        shards = weights(program, words | {"fill": functools.partial(words["fill"], plan=plan)})
        for path in parameters:
            rows = -(-whole[path].shape[axis] // 3)
            expected = np.split(whole[path], [rows, 2 * rows], axis)[rank]
            _assert_alike({path: shards[path]}, {path: expected})

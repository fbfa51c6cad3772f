import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hyperinit.api.summary.folding import fold_names, fold_recipes
from hyperinit.api.summary.text import aligned, number_ranges, size_text
from hyperinit.api.summary.words import in_words
from hyperinit.core.recipes.indexing import write_index
from hyperinit.plugins import (
    Constant,
    Draw,
    Normal,
    Pointwise,
    Replay,
    Sampler,
    TruncatedNormal,
    Uniform,
    Unknown,
    Unwritten,
    Values,
    cast,
)

SHAPE = (12, 4)


def normal(std=0.02, shape=SHAPE):
    return Draw(shape, "float32", Normal(0, std))


def written(recipe, *writes):
    for index, value in writes:
        recipe = write_index(recipe, index, value)
    return recipe


def never(*_):
    raise AssertionError("Describing a recipe must not run it.")


RECIPES = {
    "zeros": Constant(SHAPE, "float32", 0),
    "ones": Constant((), "int64", 1),
    "constant(0.25)": Constant(SHAPE, "bfloat16", 0.25),
    "constant(9007199254740993)": Constant(SHAPE, "int64", 2**53 + 1),
    "constant(-inf)": Constant(SHAPE, "float32", -np.inf),
    "uniform(-0.08839, 0.08839)": Draw(SHAPE, "float32", Uniform(-(128**-0.5), 128**-0.5)),
    "truncated_normal(0, 0.02, -2, 2)": Draw(SHAPE, "float32", TruncatedNormal(0, 0.02, -2, 2)),
    "normal(0, 0.02)": cast(normal().transpose([1, 0]).reshape((48,)), "bfloat16"),
    "normal(0, 0.02), row 3 = 0": written(normal(), (3, 0)),
    "normal(0, 0.02), row 3 = 1": written(normal(), (3, 0), (3, 1)),
    "normal(0, 0.02), column 1 = 0": written(normal(), (np.s_[:, 1], 0)),
    "normal(0, 0.02), [0:5:2, 1] = 0": written(normal(), (np.s_[:6:2, 1], 0)),
    "zeros, [4:8] = 1": written(Constant((16,), "float32", 0), (np.s_[4:8], 1)),
    "normal(0, 1), rows 8:12 = normal(0, 2)": written(
        Unwritten(SHAPE, "float32"),
        *((np.s_[4 * n : 4 * n + 4], normal(std, (4, 4))) for n, std in enumerate([1, 1, 2])),
    ),
    "normal(0, 0.02), row 0 = 0, row 1 = 1, and 3 more regions": written(
        normal(), *((n, n) for n in range(5))
    ),
    "view(normal(0, 0.02), row 3 = 0)": written(normal(), (3, 0)).transpose([1, 0]),
    "(normal(0, 0.02), row 3 = 0) * 2": Pointwise("mul", written(normal(), (3, 0)), 2),
    "(normal(0, 1) + 1) * 2": Pointwise("mul", Pointwise("add", normal(1), 1), 2),
    "1 - (normal(0, 1) - 2)": Pointwise("sub", 1, Pointwise("sub", normal(1), 2)),
    "clamp(erfinv(normal(0, 1)) * 3 + 0, -2, 2)": Pointwise(
        "min",
        Pointwise(
            "max", Pointwise("add", Pointwise("mul", Pointwise("erfinv", normal(1)), 3), 0), -2
        ),
        2,
    ),
    "orthogonal": Draw(SHAPE, "float32", Sampler("orthogonal", never)),
    "exp(normal(0, 1))": Replay(SHAPE, "float32", "exp", never, [normal(1)]),
    "known values": Values(np.eye(2)),
    "unwritten, row 0 = 1": written(Unwritten(SHAPE, "float32"), (0, 1)),
    "no recipe": Unknown(SHAPE, "float32", "was built elsewhere."),
}


@pytest.mark.parametrize("words", RECIPES)
def test_a_recipe_in_words(words):
    assert in_words(RECIPES[words]) == words


def test_a_recipe_with_exponentially_many_paths_is_cut_short():
    recipe = normal()
    for _ in range(3000):
        recipe = Pointwise("add", recipe, recipe)
    assert len(in_words(recipe)) <= 120


def numbers_in(ranges):
    numbers = []
    for part in (parts := iter(ranges.split(","))):
        if part == "...":
            step = numbers[-1] - numbers[-2]
            numbers += range(numbers[-1] + step, int(next(parts)) + 1, step)
        else:
            first, _, last = part.partition("-")
            numbers += range(int(first), int(last or first) + 1)
    return numbers


def unfolded(name):
    if braces := re.search(r"\{(.*?)\}", name):
        names = (name.replace(braces[0], str(number), 1) for number in numbers_in(braces[1]))
        return [each for name in names for each in unfolded(name)]
    return [name]


@given(st.sets(st.integers(0, 30), min_size=1), st.integers(1, 3))
def test_ranges_stand_for_exactly_their_numbers(numbers, step):
    numbers = sorted(step * number for number in numbers)
    assert numbers_in(",".join(number_ranges(numbers))) == numbers


@given(st.sets(st.tuples(st.integers(0, 4), st.integers(0, 3), st.sampled_from(["w1", "01", "2"]))))
def test_folded_names_stand_for_exactly_the_given_ones(parts):
    names = sorted("layers.{}.experts.{}.{}".format(*each) for each in parts)
    assert sorted(each for name in fold_names(names) for each in unfolded(name)) == names


def test_nested_layers_fold_into_one_name():
    names = [f"{layer}.experts.{expert}.w1" for layer in range(0, 24, 2) for expert in range(8)]
    assert fold_names(names) == ["{0,2,...,22}.experts.{0-7}.w1"]


def test_numbers_that_vary_become_a_range():
    recipes = [f"uniform(-{bound}, {bound})" for bound in ("0.5", "1e-05", "2")]
    assert fold_recipes(recipes) == "uniform(-2..-1e-05, 1e-05..2)"


@pytest.mark.parametrize(
    ("count", "text"),
    [(0, "0 B"), (1023, "1023 B"), (1536, "1.5 KiB"), (2**20 - 1, "1 MiB"), (2**40, "1 TiB")],
)
def test_sizes(count, text):
    assert size_text(count) == text


def test_columns_line_up_with_wide_characters_and_empty_ones_go():
    table = aligned(["name", "none", "size"], [["权重", "", "1"], ["w", "", "10"]], ["size"])
    assert table.splitlines() == ["name  size", "----  ----", "权重     1", "w       10"]

"""The quick reader of records gives what the ordinary reader gives, from any bytes."""

import io
import pickle
import random
from types import SimpleNamespace

import pytest

from hyperinit import HyperinitError
from hyperinit.checkpoint.formats.pickled_records import RecordReader
from hyperinit.checkpoint.formats.pickles import Instance, PickleReader
from hyperinit.checkpoint.io.paths import LocalPath
from tests.checkpoint.fuzzing import mutated

FILE = LocalPath(__file__)


class Size(tuple):
    """It is pickled as ``torch.Size`` is."""

    def __reduce__(self):
        return Size, (tuple(self),)


class Record(SimpleNamespace):
    __reduce__ = object.__reduce__


def records(chance, count):
    """Some share values with earlier ones, and some do not fit the pattern."""
    made = [None]

    def number():
        return chance.choice([0, 10, 300, 70_000, -1, 2**33, 2**50])

    def value():
        size = Size(number() for _ in range(chance.randrange(6)))
        text = chance.choice("é\n.") * chance.choice([0, 2, 100, 300])
        made.append(chance.choice([number(), size, size, text, chance.choice(made), 0.5]))
        return made[-1]

    return [
        Record(**{name: value() for name in "abcd"[: chance.randrange(5)]}) for _ in range(count)
    ]


def plain(value, depth=6):
    """Mutated pickles may be cyclic."""
    if not depth:
        return None
    if isinstance(value, Instance):
        value = [value.maker, value.args, value.state, dict(value), value.appended]
    if isinstance(value, dict):
        value = [list(item) for item in value.items()]
    return [plain(each, depth - 1) for each in value] if isinstance(value, list) else repr(value)


def outcome(reader):
    try:
        return plain(reader.read(), 9)
    except (HyperinitError, LookupError, TypeError, ValueError, AttributeError):
        return "refused"


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_as_the_ordinary_reader(protocol):
    data = pickle.dumps(records(random.Random(protocol), 1500), protocol)  # of several frames
    assert outcome(RecordReader(FILE, data)) == outcome(PickleReader(FILE, io.BytesIO(data)))
    assert len(RecordReader(FILE, data).read()) == 1500


def test_damaged_pickles_too():
    refused = 0
    for seed in range(400):
        chance = random.Random(seed)
        data = bytes(mutated(pickle.dumps(records(chance, 20), 4), chance))
        expected = outcome(PickleReader(FILE, io.BytesIO(data)))
        assert outcome(RecordReader(FILE, data)) == expected, seed
        refused += expected == "refused"
    assert 50 < refused < 380


def test_equal_fields_are_read_once():
    data = pickle.dumps([Record(corner=Size([n, 0]), shape=Size([1, 8])) for n in range(9)], 4)
    _, *others = RecordReader(FILE, data).read()
    assert len({id(each.state["shape"]) for each in others}) == 1

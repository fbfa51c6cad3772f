"""Writes small programs that build a model ``m``, in words that every dialect knows.

The stored digests are of these very programs, so they must never change. A new kind of statement
goes into wider.py.
"""

import copy
import math
import random
from dataclasses import dataclass, field

CHILDREN = ("b", "a", "c")
PARAMETERS = ("weight", "bias", "gain")
BUFFERS = ("table", "mask")
ATTRIBUTES = ("extra", "held")
SHAPES = ((4, 4), (4, 4), (4, 4), (4,), (2, 4), (3, 2))
NUMBERS = (0.3, -0.7, 1.7, 3, 0.02)
HALVES = ("float16", "bfloat16")


class Dice:
    """Of Python's generator, only ``random()`` is promised to stay the same in every version."""

    def __init__(self, seed):
        self._next = random.Random(seed).random

    def below(self, stop):
        return int(self._next() * stop)

    def chance(self, probability):
        return self._next() < probability

    def pick(self, options):
        return options[self.below(len(options))]

    def weighted(self, weights):
        return self.pick([option for option, weight in weights.items() for _ in range(weight)])


@dataclass(eq=False)
class Tensor:
    shape: tuple
    dtype: str = "float32"


@dataclass(eq=False)
class Layer:
    members: dict = field(default_factory=dict)

    def walk(self, path):
        yield path, self
        for name, member in self.members.items():
            if isinstance(member, Layer):
                yield from member.walk(f"{path}.{name}")


class Writer:
    """Keeps the outline of the model that the lines so far would build, so that the next fits."""

    def __init__(self, seed):
        self.dice = Dice(seed)
        self.lines, self.depth = [], 0
        self.name, self.root = "m", Layer()
        self.variables = []  # tensors that no layer holds, by name
        self.may_derive = True  # whether a new tensor may be computed from the model's

    def say(self, line):
        self.lines.append("    " * self.depth + line)

    def layers(self):
        return list(self.root.walk(self.name))

    def layer(self):
        return self.dice.pick([each for each in self.layers() if each[0].count(".") < 3])

    def tensors(self, leaves=(*PARAMETERS, *BUFFERS, "extra")):
        return [
            (f"{path}.{leaf}", layer.members[leaf])
            for path, layer in self.layers()
            for leaf in leaves
            if leaf in layer.members
        ]

    # Expressions. Each is of float32, has the given shape, and has memory of its own.

    def value(self, shape, depth=2):
        forms = {self.draw: 4, self.derived: 4, self.arithmetic: 5, self.rearranged: 3}
        return self.dice.weighted(forms)(shape, depth - 1) if depth else self.draw(shape)

    def draw(self, shape, _=0):
        forms = (
            "randn({})",
            "randn({})",
            "rand({})",
            "truncated({})",
            "around(rand({0}), rand({0}))",
        )
        return self.dice.pick([*forms, "erfinv(rand({}) * 1.8 - 0.9)"]).format(shape)

    def derived(self, shape, _):
        sources = self.variables + (self.tensors() if self.may_derive else [])
        if fitting := [each for each in sources if _holds(each[1].shape, shape)]:
            path, tensor = self.dice.pick(fitting)
            part = f"data({path}){self.region(tensor.shape, shape)}"
            return f"clone({part})" if tensor.dtype == "float32" else f"cast({part}, 'float32')"
        return self.draw(shape)

    def arithmetic(self, shape, depth):
        x, number = self.value(shape, depth), self.dice.pick(NUMBERS)
        match self.dice.below(8):
            case 0 | 1:
                other = self.value(self.dice.pick([shape, shape[-1:]]), depth)
                return f"({x} {self.dice.pick('+-*')} {other})"
            case 2:
                return f"({number} {self.dice.pick('+-*')} {x})"
            case 3:
                return f"clamp({x}, -0.5, 0.8)"
            case 4:
                return f"cast(cast({x}, {self.dice.pick(HALVES)!r}), 'float32')"
            case 5:
                return f"({x} / {self.dice.pick([3, 1.7, f'(rand({shape}) + 1)'])})"
        return f"({x} {self.dice.pick('+-*')} {number})"

    def rearranged(self, shape, depth):
        match self.dice.below(4):
            case 0 if len(shape) == 2:
                return f"clone({self.value(shape[::-1], depth)}.T)"
            case 1 if shape[axis := self.dice.below(len(shape))] > 1:
                first = 1 + self.dice.below(shape[axis] - 1)
                sizes = (first, shape[axis] - first)
                parts = (self.value((*shape[:axis], n, *shape[axis + 1 :]), depth) for n in sizes)
                return f"concat([{', '.join(parts)}], {axis})"
            case 2:
                return f"{self.value((math.prod(shape),), depth)}.reshape({shape})"
        larger = tuple(size + self.dice.below(3) for size in shape)
        return f"clone({self.value(larger, depth)}{self.region(larger, shape)})"

    def region(self, whole, shape):
        """An index that takes ``shape`` out of ``whole``."""
        rows = len(whole) - len(shape)
        index = [str(self.dice.below(size)) for size in whole[:rows]]
        for size, wanted in zip(whole[rows:], shape, strict=True):
            step = 2 if 2 * wanted <= size and self.dice.chance(0.3) else 1
            start = self.dice.below(size - (wanted - 1) * step)
            index.append(f"{start}:{start + (wanted - 1) * step + 1}{':2' * (step - 1)}")
        return "" if whole == shape else f"[{', '.join(index)}]"

    def new_tensor(self):
        tensor = Tensor(self.dice.pick(SHAPES))
        if self.dice.chance(0.1):
            return f"full({tensor.shape}, {self.dice.pick(NUMBERS)})", tensor
        if self.dice.chance(0.15):
            tensor.dtype = self.dice.pick(HALVES)
        return in_dtype_of(self.value(tensor.shape), tensor), tensor

    # Statements. One that finds nothing to work on writes nothing.

    def put(self, layer, leaf, code, member):
        path, holder = layer
        holder.members[leaf] = member
        is_buffer = leaf in BUFFERS
        self.say(f"buffer({path}, {leaf!r}, {code})" if is_buffer else f"{path}.{leaf} = {code}")

    def child(self, layer):
        free = [name for name in CHILDREN if name not in layer[1].members]
        return self.dice.pick(free if free and self.dice.chance(0.9) else CHILDREN)

    def add_layer(self):
        layer = self.layer()
        if self.dice.chance(0.3):
            self.put(layer, self.child(layer), "Layer()", Layer())
        else:
            linear = Layer({"weight": Tensor((4, 4)), "bias": Tensor((4,))})
            self.put(layer, self.child(layer), "linear(4)", linear)

    def add_parameter(self):
        code, tensor = self.new_tensor()
        self.put(self.layer(), self.dice.pick(PARAMETERS), f"parameter({code})", tensor)

    def add_buffer_or_attribute(self):
        (code, tensor), leaf = self.new_tensor(), self.dice.pick(BUFFERS + ATTRIBUTES)
        if leaf == "held":
            code = self.dice.pick(["[{}]", "{{'k': ({},)}}"]).format(code)
        self.put(self.layer(), leaf, code, tensor)

    def add_view(self):
        if tensors := self.tensors(PARAMETERS):
            path, whole = self.dice.pick(tensors)
            view = Tensor(self.part_of(whole.shape), whole.dtype)
            code = f"data({path}){self.region(whole.shape, view.shape)}"
            self.put(self.layer(), self.dice.pick([*BUFFERS, "extra"]), code, view)

    def add_variable(self):
        name, tensor = f"t{len(self.lines)}", Tensor(self.dice.pick([(4, 4), (8, 4)]))
        self.say(f"{name} = {self.value(tensor.shape)}")
        self.variables.append((name, tensor))

    def tie(self, leaves=None):
        leaves = leaves or self.dice.pick([PARAMETERS, PARAMETERS, BUFFERS])
        if tensors := self.tensors(leaves):
            self.put(self.layer(), self.dice.pick(leaves), *self.dice.pick(tensors))

    def tie_in_place_of_another(self):
        if tensors := self.tensors(PARAMETERS):
            (path, tensor), (other, old) = self.dice.pick(tensors), self.dice.pick(tensors)
            holder, _, leaf = other.rpartition(".")
            if old is not tensor and old.shape == tensor.shape:
                self.put((holder, dict(self.layers())[holder]), leaf, path, tensor)

    def share_or_copy(self):
        (path, source), layer = self.dice.pick(self.layers()), self.layer()
        inside = [each for _, each in source.walk(path)]
        if source is self.root or len(inside) > 3:
            return
        if layer[1] in inside or self.dice.chance(0.7):
            path, source = f"deepcopy({path})", copy.deepcopy(source)
        self.put(layer, self.child(layer), path, source)

    def part_of(self, shape):
        part = tuple(1 + self.dice.below(size) for size in shape)
        return self.dice.pick([shape, part, part, part[-1:]])

    def write(self, leaves=(*PARAMETERS, *BUFFERS, "extra")):
        if not (tensors := self.tensors(leaves)):
            return
        path, tensor = self.dice.pick(tensors)
        shape, number = self.part_of(tensor.shape), self.dice.pick(NUMBERS)
        region = self.region(tensor.shape, shape)
        target = f"data({path}){region}"
        match self.dice.below(7):
            case 0:
                self.say(f"normal_({target}, {number}, 0.4)")
            case 1:
                self.say(f"uniform_({target}, -0.2, 0.9)")
            case 2:
                self.say(f"{self.dice.pick(['fill_', 'scale_', 'scale_'])}({target}, {number})")
            case 3:
                self.say(f"add_({target}, {in_dtype_of(self.value(shape, 1), tensor)})")
            case 4:
                self.say(f"copy_({target}, {in_dtype_of(self.value(shape, 1), tensor)})")
            case _:
                value = self.dice.pick([number, in_dtype_of(self.value(shape, 1), tensor)])
                self.say(f"data({path}){region or '[:]'} = {value}")

    def write_parameter(self):
        self.write(PARAMETERS)

    def delete(self):
        path, layer = self.layer()
        if names := [name for name in CHILDREN if name in layer.members]:
            del layer.members[name := self.dice.pick(names)]
            self.say(f"del {path}.{name}")

    def inner_block(self):
        """A layer whose constructor enters a block of its own, and that may then lose a part."""
        if self.depth > 2:
            return
        outer, built = (self.name, self.root), (f"layer{len(self.lines)}", Layer())
        self.name, self.root = built
        self.block(self.building(), 2 + self.dice.below(5), creates=True)
        if self.dice.chance(0.5):
            self.delete()
        self.name, self.root = outer
        self.put(layer := self.layer(), self.child(layer), *built)

    def building(self):
        return {
            self.add_layer: 4,
            self.add_parameter: 3,
            self.add_buffer_or_attribute: 3,
            self.add_view: 1,
            self.add_variable: 1,
            self.tie: 2,
            self.share_or_copy: 4,
            self.write: 5,
            self.inner_block: 1,
        }

    def block(self, statements, length, creates=False):
        self.say(f"with block({'include_buffers=True' * self.dice.chance(0.25)}):")
        self.depth += 1
        if creates:
            self.say(f"{self.name} = Layer()")
            self.add_layer()
        start = len(self.lines)
        while len(self.lines) < start + length:
            self.dice.weighted(statements)()
        self.depth -= 1

    def later_block(self):
        self.variables, self.may_derive = [], False
        statements = {self.write_parameter: 5, self.tie_in_place_of_another: 2}
        statements |= {self.add_layer: 1, self.add_parameter: 1}
        self.block(statements, 1 + self.dice.below(4))

    def after_the_block(self):
        self.dice.pick([self.later_block, self.later_block, self.tie_in_place_of_another])()

    def program(self):
        self.block(self.building(), 3 + self.dice.below(10), creates=True)
        for _ in range(self.dice.below(3)):
            self.after_the_block()
        if self.dice.chance(0.1):
            self.say("m = deepcopy(m)")
        self.say("whole(m)")  # It does nothing, but marks where a stage parts from the whole.
        for _ in range(self.dice.pick([0, 0, 1, 1, 2])):
            self.delete()
        options = ["", "", "", "", ", dtype='bfloat16'", ", dtype='float16'", ", stage=2"]
        self.say(f"fill(m, seed={self.dice.below(1000)}{self.dice.pick(options)})")
        return "\n".join(self.lines)


def _holds(whole, shape):
    return len(whole) >= len(shape) and all(map(int.__ge__, whole[::-1], shape[::-1]))


def in_dtype_of(code, tensor):
    return code if tensor.dtype == "float32" else f"cast({code}, {tensor.dtype!r})"


def program(seed):
    return Writer(seed).program()

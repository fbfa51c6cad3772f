"""Programs that are not pinned: with replayed operators, and with what release 0.1.0 got wrong."""

from tests.programs.generator import NUMBERS, PARAMETERS, Writer


class WiderWriter(Writer):
    def arithmetic(self, shape, depth):
        x, other = self.value(shape, depth), self.draw(shape)
        replayed = [
            f"tanh({x})",
            f"abs({x})",
            f"{x}.cumsum({self.dice.below(len(shape))})",
            f"({x} - {other}.mean())",
            f"({x} @ rand({shape[-1:] * 2}))",
            f"where({self.table(shape)} > 0, {x}, {other})",
            f"clone({x}[{[self.dice.below(shape[0]) for _ in range(shape[0])]}])",
        ]
        return (
            self.dice.pick(replayed) if self.dice.chance(0.4) else super().arithmetic(shape, depth)
        )

    def draw(self, shape, _=0):
        return self.table(shape) if self.dice.chance(0.2) else super().draw(shape)

    def table(self, shape):
        return f"table({shape}, {self.dice.below(100)})"

    def write_by_index(self):
        if tensors := [each for each in self.tensors(PARAMETERS) if each[1].dtype == "float32"]:
            path, tensor = self.dice.pick(tensors)
            rows = sorted({self.dice.below(tensor.shape[0]) for _ in range(2)})
            values = self.value((len(rows), *tensor.shape[1:]), 1)
            number, mask = self.dice.pick(NUMBERS), f"{self.table(tensor.shape)} > 0"
            index, value = self.dice.pick([(rows, values), (rows, number), (mask, number)])
            self.say(f"data({path})[{index}] = {value}")

    def building(self):
        return super().building() | {self.write_by_index: 1}

    def later_block(self):
        self.variables = []
        self.block(
            self.building() | {self.write: 0, self.write_parameter: 5}, 1 + self.dice.below(4)
        )

    def after_the_block(self):
        self.dice.pick(
            [super().after_the_block, super().after_the_block, self.tie, self.share_or_copy]
        )()


def program(seed):
    return WiderWriter(seed).program()

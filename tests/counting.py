"""A stand-in for a tensor in a file, which counts its reads."""

from hyperinit.plugins import Values


class Counted(Values):
    def __init__(self, array):
        super().__init__(array)
        self.external, self.reads = True, 0

    def fill(self, box, out, context):
        self.reads += 1
        super().fill(box, out, context)

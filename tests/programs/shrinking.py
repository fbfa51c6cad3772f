"""Cuts a failing program down to the statements that it needs."""


def _without(lines, start):
    """The lines, less one statement and its body."""

    def depth(line):
        return len(line) - len(line.lstrip())

    stop = start + 1
    while stop < len(lines) and depth(lines[stop]) > depth(lines[start]):
        stop += 1
    return lines[:start] + lines[stop:]


def shrunk(program, still_fails):
    lines, before = program.splitlines(), None
    while lines != before:
        before = lines
        for start in reversed(range(len(lines) - 1)):  # The last line fills the model.
            shorter = _without(lines, start)
            if still_fails("\n".join(shorter)):
                lines = shorter
    return "\n".join(lines)

"""The values that a checkpoint holds beside its tensors: steps, rates, names and lists of them."""

from __future__ import annotations

from collections.abc import Callable

from hyperinit.checkpoint.formats import hyperinit_checkpoint_formats
from hyperinit.checkpoint.formats.pickled_values import MODULE_VERSIONS
from hyperinit.checkpoint.io.damage import parsing
from hyperinit.checkpoint.stored.contents import Contents
from hyperinit.checkpoint.stored.nesting import Keys


def plain_values(contents: Contents) -> dict[Keys, Callable[[], object]]:
    """Each value by its keys, as the tensors are named. Calling one reads it as inert data.

    The values are those that ``torch.distributed.checkpoint`` would store one by one: a list or
    tuple is one value, unless it holds a tensor or a mapping.
    """
    return {keys: read for keys, read in _all(contents).items() if MODULE_VERSIONS not in keys}


def module_versions(contents: Contents) -> dict[Keys, Callable[[], object]]:
    """The ``_metadata`` of each of PyTorch's state dicts, by the keys that lead to that dict."""
    return {
        keys[:-1]: read for keys, read in _all(contents).items() if MODULE_VERSIONS in keys[-1:]
    }


def _all(contents: Contents) -> dict[Keys, Callable[[], object]]:
    for format in hyperinit_checkpoint_formats():
        with parsing(contents.where, format.name):
            # The index of several files is not itself in their format.
            if format.name == contents.format and format.recognizes(contents.where):
                return dict(format._plain_values(contents.where))
    return {}

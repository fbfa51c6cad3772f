"""A checkpoint's tensors and plain values, by dotted name."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from hyperinit.api.checkpoint_argument import as_stored, opened
from hyperinit.api.state.tree import Tree
from hyperinit.checkpoint.formats.plain_values import plain_values
from hyperinit.checkpoint.loading.fitting import Entry
from hyperinit.checkpoint.stored.contents import Checkpoint, Contents, contents_of
from hyperinit.checkpoint.stored.nesting import dotted


@dataclass(frozen=True)
class Stored:
    """Calling a plain value reads it. ``contents`` is ``None`` for a mapping in memory."""

    tensors: Mapping[str, Entry]
    plain: Mapping[str, Callable[[], Any]]
    contents: Contents | None

    @classmethod
    def of(cls, checkpoint: str | os.PathLike[str] | Mapping[str, Any]) -> Stored:
        found = opened(checkpoint)
        if isinstance(found, Checkpoint):
            contents = contents_of(found)
            return cls(found, dotted(plain_values(contents), contents.where), contents)
        if isinstance(found, Contents):
            plain = dotted(plain_values(found), found.where)
            return cls(dotted(found.tensors, found.where), plain, found)
        tree = Tree()
        tree.add("", found)
        tensors = {name: as_stored(value) for name, value in tree.tensors.items()}
        return cls(
            {name: tensor for name, tensor in tensors.items() if tensor is not None},
            {name: partial(copy.deepcopy, leaf.value) for name, leaf in tree.plain.items()},
            None,
        )

    @cached_property
    def containers(self) -> set[str]:
        """The names that have others below them."""
        parts = (name.split(".") for name in (*self.tensors, *self.plain))
        return {".".join(each[:length]) for each in parts for length in range(len(each))}

    def below(self, prefix: str) -> dict[str, Any]:
        """Tensors and plain values, named from ``prefix`` on."""
        start = f"{prefix}." if prefix else ""
        entries = (*self.tensors.items(), *self.plain.items())
        return {name[len(start) :]: each for name, each in entries if name.startswith(start)}

    def part(
        self, prefix: str, keys: Collection[str]
    ) -> tuple[Contents | Mapping[str, Any], tuple[Contents, str] | None]:
        """A checkpoint of what is stored at ``prefix + key``, and where in the files it lies."""
        tensors = {key: self.tensors[prefix + key] for key in keys if prefix + key in self.tensors}
        if self.contents is None:  # A module's extra state may be among the plain values.
            return {key: self.plain[prefix + key]() for key in {*keys} - {*tensors}} | tensors, None
        part = replace(self.contents, tensors={(key,): each for key, each in tensors.items()})
        return part, (self.contents, prefix)

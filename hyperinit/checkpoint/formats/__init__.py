"""The plugin with the built-in formats. They are imported when a checkpoint is first opened."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from hyperinit.checkpoint.format import CheckpointFormat


# The same marker as `hyperinit.hookimpl`, which this layer cannot import.
@pluggy.HookimplMarker("hyperinit")
def hyperinit_checkpoint_formats() -> list[CheckpointFormat]:
    from hyperinit.checkpoint.formats.safetensors import Safetensors

    return [Safetensors()]

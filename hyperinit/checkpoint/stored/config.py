"""The configuration that model libraries save beside the weights."""

from __future__ import annotations

from typing import Any

from hyperinit.checkpoint.io.damage import read_json
from hyperinit.checkpoint.io.paths import CheckpointPath


def config_in(folder: CheckpointPath | None, name: str = "config.json") -> dict[str, Any]:
    """Empty where there is none."""
    if folder is None or not (file := folder / name).is_file():
        return {}
    config = read_json(file, 0, file.size)
    return config if isinstance(config, dict) else {}

"""The files beside a checkpoint that transformers needs to open it: config, tokenizer and so on."""

from __future__ import annotations

import json
import shutil
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from hyperinit.checkpoint.io.paths import CheckpointPath, stream
from hyperinit.core.dtypes import DType

_CONFIG = "config.json"
_PATTERNS = (
    *(_CONFIG, "*_config.json", "params.json", "chat_template.*"),
    *("tokenizer.json", "tokenizer.model*", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.*", "merges.txt", "normalizer.json", "*.spm", "*.tiktoken", "*piece*.model"),
    # The code of a model that transformers does not have built in.
    *(f"{kind}_*.py" for kind in ("configuration", "modeling", "tokenization", "*processing")),
)


def companions_in(folder: CheckpointPath) -> list[CheckpointPath]:
    names = (n for n in folder.names() if n[0] != "." and not {":", "\\"} & set(n))
    files = (folder / name for name in names if any(fnmatchcase(name, p) for p in _PATTERNS))
    return [file for file in files if file.is_file()]


def copy_companion(file: CheckpointPath, folder: Path, dtype: DType | None) -> None:
    copy = folder / file.name
    with stream(file) as original, open(copy, "xb") as out:
        shutil.copyfileobj(original, out)
    if dtype is not None and file.name == _CONFIG:
        with suppress(ValueError, RecursionError):  # Then it is no config of transformers'.
            config = json.loads(copy.read_bytes())
            if _record(config, dtype):
                copy.write_text(json.dumps(config, indent=2) + "\n")


def _record(config: Any, dtype: DType) -> bool:
    """transformers casts the weights to the config's dtype, which would undo ``--dtype``."""
    if not isinstance(config, dict):
        return False
    keys = [key for key in ("dtype", "torch_dtype") if isinstance(config.get(key), str)]
    config.update(dict.fromkeys(keys, dtype.name))
    parts = [part for part in config.values() if isinstance(part, dict) and "model_type" in part]
    return any([bool(keys), *(_record(part, dtype) for part in parts)])

"""The files beside a checkpoint that its library needs to open it: config, tokenizer and so on."""

from __future__ import annotations

import json
import shutil
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from hyperinit.checkpoint.io.paths import CheckpointPath, stream
from hyperinit.core.dtypes import DType
from hyperinit.core.errors import listing, warn

_CONFIG = "config.json"
_PATTERNS = (
    *(_CONFIG, "*_config.json", "params.json", "chat_template.*"),
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.*", "tekken.json"),
    *("tokenizer.model*", "*.model", "*.spm", "*.tiktoken", "*.tokenizer"),
    *("vocab.*", "vocab-*.json", "*_vocab.json", "merges.txt", "bpe.codes", "dict.txt"),
    *("normalizer.json", "byte_maps.json", "emoji.json", "word_*.json"),
)
# The code of a model that its library does not have built in.
_CODE = tuple(
    f"{kind}_*.py" for kind in ("configuration", "modeling", "tokenization", "*processing")
)
_FOLDERS = ("additional_chat_templates", "[0-9]_*")  # The second is sentence-transformers'.


@dataclass(frozen=True)
class ConfigChanges:
    """How the result's tensors differ from those that the config describes."""

    dtype: DType | None
    dequantized: bool


def companions_in(folder: CheckpointPath, changes: ConfigChanges) -> list[CheckpointPath]:
    names = [name for name in folder.names() if name[0] != "."]

    def named(*patterns: str) -> list[CheckpointPath]:
        return [folder._child(n) for n in names if any(fnmatchcase(n, p) for p in patterns)]

    configs = (file for file in named(_CONFIG, "*_config.json") if file.is_file())
    # Such code may import any module beside it.
    has_code = named("*.py") and (named(*_CODE) or any(map(_names_code, configs)))
    found = named(*_PATTERNS, "*.py") if has_code else named(*_PATTERNS)
    if changes.dequantized:
        found = [file for file in found if not fnmatchcase(file.name, "*quant*_config.json")]
    lost = [file.name for file in found if not file.is_file() and not file.is_folder()]
    if lost:
        warn(f"Not copied from {folder}, as they link to files that are gone: {listing(lost)}.")
    if folders := [each.name for each in named(*_FOLDERS) if each.is_folder() and named(_CONFIG)]:
        warn(f"Folders are not copied, and the model may need {listing(folders)} from {folder}.")
    return [file for file in found if file.is_file()]


def _names_code(config: CheckpointPath) -> bool:
    return b'"auto_map"' in config.read(0, config.size)


def copy_companion(file: CheckpointPath, folder: Path, changes: ConfigChanges) -> None:
    copy = folder / file.name
    with stream(file) as original, open(copy, "xb") as out:
        shutil.copyfileobj(original, out, 4 << 20)
    if file.name != _CONFIG or (changes.dtype is None and not changes.dequantized):
        return
    try:
        config = json.loads(copy.read_bytes())
        if _update(config, changes):
            copy.write_text(json.dumps(config, indent=2) + "\n")
    except (ValueError, RecursionError) as error:
        warn(
            f"{file} is not JSON ({error}), so it is copied as it is. It still describes the "
            "source's dtype and quantisation."
        )


def _update(config: Any, changes: ConfigChanges) -> bool:
    """Return whether anything changed. transformers casts the weights to the config's dtype."""
    if not isinstance(config, dict):
        return False
    before = dict(config)
    for key in ("dtype", "torch_dtype"):
        if changes.dtype is not None and isinstance(config.get(key), str):
            config[key] = changes.dtype.name
    if changes.dequantized:
        config.pop("quantization_config", None)
    parts = [part for part in config.values() if isinstance(part, dict) and "model_type" in part]
    return any([config != before, *(_update(part, changes) for part in parts)])

"""Write any readable checkpoint as safetensors with an index, however it was sharded.

Names and layouts stay as they are, and the files record which framework's they are.
Config and tokenizer files beside the source are copied. With --like, all of that is as
transformers' save_pretrained writes it. The result appears only once it is complete.
"""

from __future__ import annotations

import argparse
import re
from decimal import Decimal

from hyperinit.api.summary.text import counted, printable, size_text
from hyperinit.checkpoint.finding.listing import NUMBERED
from hyperinit.checkpoint.formats import writing
from hyperinit.checkpoint.io.locating import locate
from hyperinit.checkpoint.stored.tensors import recipe_of
from hyperinit.cli import like, reading
from hyperinit.cli.casting import cast_floats, commonest_float, dequantize, warn_of_overflow
from hyperinit.cli.companions import ConfigChanges, companions_in, copy_companion
from hyperinit.cli.destination import Destination
from hyperinit.cli.output import Report, in_natural_order
from hyperinit.cli.result import Result, as_folder, stem_for
from hyperinit.core.dtypes import DType, as_dtype
from hyperinit.core.errors import CheckpointError, HyperinitError, UsageError, warn

PURPOSE = "write a checkpoint as safetensors"
EXAMPLES = """\
examples:
  hyperinit convert checkpoints/step-1000 llama --dtype bfloat16 --max-shard-size 2GB
  hyperinit convert global_step_100/actor tuned --like hf://Qwen/Qwen3-30B-A3B
  hyperinit convert llama-fp8 llama --dequantize
  hyperinit convert resnet.pdparams resnet.safetensors
  hyperinit convert tp-files merged --split '*.qkv.*=0' --split '*.out.weight=1' --split '*=none'
"""

_DTYPES = ("bfloat16", "float16", "float32", "float64")


def add_to(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help=reading.CHECKPOINT)
    parser.add_argument(
        "destination", metavar="DST", help="a folder, or one file whose name ends in .safetensors"
    )
    parser.add_argument(
        "--like",
        metavar="MODEL",
        help="write what transformers saves for this model (a folder or hf://org/name), with its "
        "config and tokenizer",
    )
    parser.add_argument(
        "--dtype", type=_dtype, help=f"cast floating tensors to one of {', '.join(_DTYPES)}"
    )
    parser.add_argument(
        "--dequantize",
        action="store_true",
        help="multiply float8 and MXFP4 weights by their scales, into --dtype or the others' dtype",
    )
    parser.add_argument(
        "--max-shard-size",
        metavar="SIZE",
        type=_size,
        help="the most tensor bytes in a file, such as 500MB or 2GiB (default: 5GB, or with --like "
        "transformers' own)",
    )
    reading.add_split(parser)
    reading.add_all(parser)
    parser.add_argument(
        "--force", action="store_true", help="replace an earlier result in DST; other files stay"
    )


def _dtype(text: str) -> DType:
    try:
        if (dtype := as_dtype(text)).name in _DTYPES:
            return dtype
    except UsageError:
        pass
    raise argparse.ArgumentTypeError(f"expected one of {', '.join(_DTYPES)}, not {text!r}")


def _size(text: str) -> int:
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?(?:([KMGT])(I?))?B?", text.upper())
    power = " KMGT".index(match[2] or " ") if match else 0
    if match and (size := int(Decimal(match[1]) * (1024 if match[3] else 1000) ** power)):
        return size
    raise argparse.ArgumentTypeError(f"expected a size such as 500MB or 2GiB, not {text!r}")


def run(arguments: argparse.Namespace) -> Report:
    selection = reading.select(arguments.source, arguments)
    contents, dtype, limit = selection.contents, arguments.dtype, arguments.max_shard_size
    if contents.is_difference:
        warn('The source is a difference, which the result does not say. Load it with mode="add".')
    if contents.format == "safetensors-ranks":
        if arguments.like is None:
            warn(
                "The source does not record how many ranks saved it. If the last ranks' files are "
                "missing, its tensors come out too short. --like checks them against a model."
            )
    elif (shard := NUMBERED.fullmatch(contents.where.name)) and int(shard["count"]) > 1:
        warn(
            f"The source is one shard of {int(shard['count'])}, and the others are not read. For "
            "the whole model, give their folder or index."
        )
    stored = dequantize(selection.tensors, dtype) if arguments.dequantize else selection.tensors
    saved = None
    if arguments.like is None:
        beside, stem = contents.folder, stem_for(contents)
        changes = ConfigChanges(dtype, dequantized=stored is not selection.tensors)
        tensors = {name: recipe_of(stored[name]) for name in in_natural_order(stored)}
    else:
        beside, stem = locate(arguments.like), writing.STEM
        saved = like.arranged(beside, stored, dtype)
        tensors = {name: recipe_of(tensor) for name, tensor in saved.tensors.items()}
        # The config may be that of a model in another dtype, or of a quantised one.
        found = commonest_float(tensors.values()) if dtype is None else dtype
        changes = ConfigChanges(found, dequantized=True)
    writing.refuse_unwritable(tensors)
    if dtype is not None:
        tensors = cast_floats(tensors, dtype, saved.in_float32 if saved else ())

    companions = companions_in(beside, changes)
    sources = [contents.where, contents.folder, *contents.files, beside, *companions]
    destination = Destination(arguments.destination, stem, list(map(str, sources)), arguments.force)
    metadata = like.METADATA if saved else writing.metadata_for(tensors, selection.saved_by)
    if destination.is_file:
        if limit is not None:
            raise UsageError(f"{arguments.destination!r} is one file. For shards, name a folder.")
        result, companions = Result({destination.path.name: tensors}, metadata), []
    elif saved:
        result = like.as_pretrained(saved, tensors, limit)
    else:
        result = as_folder(tensors, metadata, stem, limit)

    names = [*result.names, *(file.name for file in companions)]
    try:
        with destination.staging(names, result.nbytes) as folder:
            for file in companions:
                copy_companion(file, folder, changes)
            result.write(folder)
    except HyperinitError:
        raise
    except OSError as error:
        raise CheckpointError(
            f"Cannot write {arguments.destination!r}: {error.strerror or error}. It is as it was."
        ) from error
    warn_of_overflow(tensors)

    data = {
        "path": str(destination.path),
        "saved_by": selection.saved_by,
        "tensors": len(tensors),
        "bytes": result.nbytes,
        "files": names,
        "left_out": selection.left_out,
    }
    count, size = counted(len(tensors), "tensor"), size_text(result.nbytes)
    kind = "" if destination.is_file else "the folder "  # It may be named like a file: out.pt.
    lines = [
        f"Wrote {count} ({size}) to {kind}{destination.path}"
        + (f", in {len(result.shards)} shards." if len(result.shards) > 1 else ".")
    ]
    if companions:
        lines.append(f"Copied {', '.join(file.name for file in companions)}.")
    if selection.saved_by not in (None, "torch"):
        lines.append(f"The tensors keep {selection.saved_by}'s layout, which hyperinit.load knows.")
    return Report(data, lambda: "\n".join(map(printable, lines)))

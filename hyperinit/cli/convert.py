"""Write any readable checkpoint as safetensors with an index, however it was sharded.

Names and layouts stay as they are, and the files record which framework's they are.
Config and tokenizer files beside the source are copied. The result appears only once it
is complete.
"""

from __future__ import annotations

import argparse
import re
from decimal import Decimal

from hyperinit.api.summary.text import counted, printable, size_text
from hyperinit.checkpoint.formats import writing
from hyperinit.checkpoint.io.ranges import prepare
from hyperinit.cli import reading
from hyperinit.cli.casting import cast_floats, warn_of_overflow
from hyperinit.cli.companions import companions_in, copy_companion
from hyperinit.cli.destination import Destination
from hyperinit.cli.output import Report, in_natural_order
from hyperinit.core.dtypes import DType, as_dtype
from hyperinit.core.errors import CheckpointError, HyperinitError, UsageError, warn
from hyperinit.core.filling.progress import progress_bar

PURPOSE = "write a checkpoint as safetensors"
EXAMPLES = """\
examples:
  hyperinit convert checkpoints/step-1000 llama --dtype bfloat16 --max-shard-size 2GB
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
        "--dtype", type=_dtype, help=f"cast floating tensors to one of {', '.join(_DTYPES)}"
    )
    parser.add_argument(
        "--max-shard-size",
        metavar="SIZE",
        type=_size,
        help="the most tensor bytes in a file, such as 500MB or 2GiB (default: 5GB)",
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
    contents = selection.contents
    companions = companions_in(contents.folder)
    sources = [contents.where, contents.folder, *contents.files, *companions]
    destination = Destination(arguments.destination, list(map(str, sources)), arguments.force)
    tensors = {name: selection.sources[name] for name in in_natural_order(selection.sources)}
    writing.refuse_unwritable(tensors)
    if arguments.dtype is not None:
        tensors = cast_floats(tensors, arguments.dtype)
    if contents.is_difference:
        warn('The source is a difference, which the result does not say. Load it with mode="add".')

    files: dict[str, writing.Tensors]
    if not destination.is_file:
        files = writing.shards(tensors, arguments.max_shard_size or 5 * 10**9)
        names = [*files, writing.INDEX, *(file.name for file in companions)]
    elif arguments.max_shard_size is None:
        files, companions, names = {destination.path.name: tensors}, [], [destination.path.name]
    else:
        raise UsageError(f"{arguments.destination!r} is one file. For shards, name a folder.")

    metadata = writing.metadata_for(tensors, selection.saved_by)
    size = sum(map(writing.nbytes, tensors.values()))
    try:
        with destination.staging(names, size) as folder:
            prepare(tensors.values())
            for file in companions:
                copy_companion(file, folder, arguments.dtype)
            with progress_bar("Converting", size, None) as advance:
                for name, shard in files.items():
                    writing.write_file(folder / name, shard, metadata, advance)
            if not destination.is_file:
                writing.write_index(folder, files)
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
        "bytes": size,
        "files": names,
        "left_out": selection.left_out,
    }
    lines = [
        f"Wrote {counted(len(tensors), 'tensor')} ({size_text(size)}) to {destination.path}"
        + (f", in {len(files)} shards." if len(files) > 1 else ".")
    ]
    if companions:
        lines.append(f"Copied {', '.join(file.name for file in companions)}.")
    if selection.saved_by not in (None, "torch"):
        lines.append(f"The tensors keep {selection.saved_by}'s layout, which hyperinit.load knows.")
    return Report(data, lambda: "\n".join(map(printable, lines)))

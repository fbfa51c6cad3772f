"""On two of fleet's ranks: `load` against the tensor-parallel loader of the library named first."""

import importlib
import sys
from functools import partial
from pathlib import Path

import paddle.distributed as dist

from tests.platforms.paddle.rank_script import fleet_with
from tests.ranks import report

if __name__ == "__main__":
    dist.init_parallel_env()
    tests = importlib.import_module(f"tests.libraries.test_{sys.argv[1]}")
    with fleet_with("mp_degree"):
        check = partial(tests.on_a_rank, Path(sys.argv[2]), dist.get_rank())
        report({"tensor parallel": check})
    dist.barrier()

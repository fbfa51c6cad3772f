"""Importing, deferring and drawing."""

from benchmarks.measure import MIB, Contender
from benchmarks.targets import Job, Target, on_recycled_memory, overhead, pair, speed, time

AVX2 = (("ATEN_CPU_CAPABILITY", "avx2"),)
IMPORTS = {
    "hyperinit": "import hyperinit",
    "every public name": "from hyperinit import *",
    "NumPy": "import numpy",
}
LIBRARIES = {"hyperinit": "hyperinit", "accelerate": "accelerate"}


def above_numpy(ours):
    claim = f"{ours}: time above NumPy's, ms"
    return Target(claim, lambda f: 1000 * (f[ours]["seconds"] - f["NumPy"]["seconds"]), at_most=50)


def materializing(dtype, itemsize, *others):
    contenders = [
        Contender("hyperinit", "initializing.ours", (dtype,)),
        Contender("PyTorch", "initializing.pytorch", (dtype,)),
        Contender("writing memory once", "machine.write_once", (itemsize,)),
        *others,
    ]
    peers = [speed(peer.label, 5) for peer in (contenders[1], *others)]
    return Job(f"Initialise, {dtype}", contenders, (*peers, time("writing memory once", 1.3)), True)


def on_framework(name):
    ways = {"hyperinit": "materialize", name: "plain", "deferring 1.2 billion": "defer"}
    deferring = Target(
        "deferring 1.2 billion: peak, MiB",
        lambda f: f["deferring 1.2 billion"]["peak"] / MIB,
        at_most=64,
    )
    contenders = [Contender(n, "frameworks.matrices", (name.lower(), w)) for n, w in ways.items()]
    return Job(f"Initialise on {name}", contenders, (speed(name, 8), deferring))


JOBS = {
    "float32": materializing("float32", 4, Contender("JAX", "frameworks.jax_normal")),
    "bfloat16": materializing("bfloat16", 2),
    "paddle": on_framework("Paddle"),
    "mindspore": on_framework("MindSpore"),
    "shards": Job(
        "Initialise one shard of 1 GiB",
        [
            Contender("normal rows", "initializing.one_shard", ("normal_", 0)),
            Contender("truncated normal", "initializing.one_shard", ("trunc_normal_", 0)),
            Contender("256 columns", "initializing.one_shard", ("normal_", 1)),
        ],
        (time("normal rows", 1.5, "truncated normal"), time("normal rows", 1.5, "256 columns")),
    ),
    "70b": Job(
        "Initialise one rank of Llama 70B, bfloat16",
        pair("initializing.one_rank_of_70b", {"1 of 128": 128, "1 of 32": 32}),
        (overhead("1 of 128", 1.05), time("1 of 128", 4, "1 of 32")),
    ),
    "defer": Job(
        "Defer Llama 70B", pair("initializing.defer_70b", LIBRARIES), (speed("accelerate", 1),)
    ),
    "first": Job("The first block in a process", pair("frameworks.first_block", LIBRARIES)),
    "layers": Job(
        "Initialise 10,000 Linear(16, 16)",
        pair("initializing.small_layers", {"hyperinit": "hyperinit", "PyTorch": "torch"}),
        (time("PyTorch", 1.5),),
    ),
    "tensors": Job(
        "Initialise small tensors",
        pair("initializing.small_tensors", {"10,000": 10_000, "100,000": 100_000}),
        (time("10,000", 12, "100,000"),),
    ),
    "mesh": Job(
        "Initialise equal shards on two meshes",
        pair("initializing.on_a_mesh", {"16 ranks": 16, "16,384 ranks": 16_384}),
        (time("16 ranks", 1, "16,384 ranks"),),
    ),
    "import": Job(
        "Import",
        pair("machine.run_import", IMPORTS),
        (above_numpy("hyperinit"), above_numpy("every public name")),
    ),
}
JOBS |= {
    "float32-recycled": on_recycled_memory(
        JOBS["float32"], ["hyperinit", "PyTorch"], (speed("PyTorch", 10),)
    ),
    "avx2": Job(
        "Initialise, bfloat16, AVX2 alone, recycled memory",
        [
            Contender("hyperinit", "initializing.ours", ("bfloat16", "avx2"), AVX2),
            Contender("PyTorch", "initializing.pytorch", ("bfloat16",), AVX2),
        ],
        (speed("PyTorch", 4),),
        recycled=True,
    ),
}

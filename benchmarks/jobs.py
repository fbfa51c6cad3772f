"""Who competes at what, and the targets."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from benchmarks.measure import MIB, Contender


@dataclass(frozen=True)
class Target:
    """``measure`` takes the median figures by contender, and gives a number to hold to a bound."""

    claim: str
    measure: Callable[[dict], float]
    at_least: float = float("-inf")
    at_most: float = float("inf")


@dataclass(frozen=True)
class Job:
    title: str
    contenders: list[Contender]
    targets: tuple[Target, ...] = ()
    charted: bool = False
    recycled: bool = False  # Each contender frees 4 GiB just before its clock starts.


def speed(peer, times, ours="hyperinit"):
    claim = f"{ours}: times as fast as {peer}"
    return Target(claim, lambda f: f[peer]["seconds"] / f[ours]["seconds"], at_least=times)


def time(peer, times, ours="hyperinit"):
    claim = f"{ours}: time, relative to {peer}"
    return Target(claim, lambda f: f[ours]["seconds"] / f[peer]["seconds"], at_most=times)


def overhead(ours="hyperinit", share=1.0):
    claim = f"{ours}: peak above the weights{'' if share == 1 else ' and 5%'}, MiB"
    return Target(claim, lambda f: (f[ours]["peak"] - share * f[ours]["held"]) / MIB, at_most=128)


def above_numpy(ours):
    claim = f"{ours}: time above NumPy's, ms"
    return Target(claim, lambda f: 1000 * (f[ours]["seconds"] - f["NumPy"]["seconds"]), at_most=50)


def loader(label, name, cache="warm", **options):
    return Contender(label, "loading.load", (name, cache, *options.items()))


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


def whole_loads(cache):
    return [
        loader("hyperinit", "ours", cache),
        loader("hyperinit, mmap=True", "ours", cache, mmap=True),
        Contender("a plain threaded read", "machine.read_once", (cache,)),
        loader("transformers", "transformers", cache),
    ]


def pair(function, labels):
    return [Contender(label, function, (argument,)) for label, argument in labels.items()]


def on_recycled_memory(job, labels, targets):
    contenders = [each for each in job.contenders if each.label in labels]
    title = f"{job.title}, recycled memory"
    return replace(job, title=title, contenders=contenders, targets=targets, recycled=True)


def scaling(title, function, count):
    few, many = f"{count:,}", f"{4 * count:,}"
    contenders = pair(f"scaling.{function}", {few: count, many: 4 * count})
    return Job(title, contenders, (time(few, 5, many),))


def experts():
    contenders = [
        Contender(f"{scheme} by {way}", "experts.load", (scheme, dim))
        for scheme in ("bfloat16", "float8", "mxfp4")
        for dim, way in enumerate(("experts", "rows", "columns"))
    ]
    targets = (
        Target(
            "the highest peak above the shard, MiB",
            lambda f: max(each["peak"] - each["held"] for each in f.values()) / MIB,
            at_most=256,
        ),
        Target(
            "the most bytes read, relative to the rank's own",
            lambda f: max(each["bytes_read"] / each["own_bytes"] for each in f.values()),
            at_most=1.1,
        ),
    )
    return Job("Load one rank of a mixture of experts", contenders, targets)


IMPORTS = {
    "hyperinit": "import hyperinit",
    "every public name": "from hyperinit import *",
    "NumPy": "import numpy",
}
LIBRARIES = {"hyperinit": "hyperinit", "accelerate": "accelerate"}


def under_trainers():
    runs = [(name, "fsdp", "new") for name in ("accelerate", "transformers", "fabric", "lightning")]
    runs += [("transformers", "fsdp", "pretrained")]
    runs += [(name, "tp", "pretrained") for name in ("accelerate", "fabric")]
    targets = [replace(overhead(", ".join(run)), at_most=256) for run in runs]
    runs += [("accelerate", "fsdp", "plain")]  # built without a block
    contenders = [Contender(", ".join(run), "trainers.until_the_first_step", run) for run in runs]
    return Job("One of two ranks, until the first step", contenders, tuple(targets))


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
    "tensors": Job(
        "Initialise small tensors",
        pair("initializing.small_tensors", {"10,000": 10_000, "100,000": 100_000}),
        (time("10,000", 12, "100,000"),),
    ),
    "writes": scaling("Write every other row", "row_writes", 1250),
    "products": scaling("Scale each row", "row_products", 500),
    "averages": scaling("Average with the transpose", "averages", 100),
    "rules": scaling("Rules in a plan", "plan_rules", 1000),
    "policies": scaling("Rules in a policy", "policy_rules", 1000),
    "joins": scaling("Read each part of a concat", "joins", 2000),
    "mesh": Job(
        "Initialise equal shards on two meshes",
        pair("initializing.on_a_mesh", {"16 ranks": 16, "16,384 ranks": 16_384}),
        (time("16 ranks", 1, "16,384 ranks"),),
    ),
    "load": Job(
        "Load, warm cache",
        [
            *whole_loads("warm"),
            loader("accelerate", "accelerate"),
            loader("safetensors", "safetensors"),
            loader("torch.distributed.checkpoint", "dcp"),
            loader("hyperinit, the same files", "ours_dcp"),
            loader("1 of 8 by rows", "ours", split=0),
            loader("1 of 8 by columns", "ours", split=1),
        ],
        (
            time("a plain threaded read", 1.25),
            overhead(),
            speed("transformers", 1, "hyperinit, mmap=True"),
            time("hyperinit", 1 / 6, "1 of 8 by rows"),
            time("hyperinit", 1 / 4, "1 of 8 by columns"),
            Target(
                "1 of 8 by rows: bytes read, relative to the shard",
                lambda f: f["1 of 8 by rows"]["bytes_read"] / f["1 of 8 by rows"]["held"],
                at_most=1.1,
            ),
        ),
        charted=True,
    ),
    "cast": Job(
        "Load with a cast to bfloat16",
        [
            loader("hyperinit", "ours", dtype="bfloat16"),
            loader("transformers", "transformers", dtype="bfloat16"),
        ],
        (speed("transformers", 1), overhead()),
        charted=True,
    ),
    "experts": experts(),
    "cold": Job("Load, cold cache", whole_loads("cold"), charted=True),
    "merge": Job(
        "Merge two ranks' files into save_pretrained's",
        [Contender("hyperinit", "merging.ours"), Contender("in memory", "merging.in_memory")],
        (Target("hyperinit: peak, MiB", lambda f: f["hyperinit"]["peak"] / MIB, at_most=256),),
    ),
    "trainers": under_trainers(),
    "import": Job(
        "Import",
        pair("machine.run_import", IMPORTS),
        (above_numpy("hyperinit"), above_numpy("every public name")),
    ),
}
JOBS |= {
    "float32-recycled": on_recycled_memory(
        JOBS["float32"], ["hyperinit", "PyTorch"], (speed("PyTorch", 5),)
    ),
    "load-recycled": on_recycled_memory(
        JOBS["load"], ["hyperinit", "a plain threaded read"], (time("a plain threaded read", 1.25),)
    ),
    "cast-recycled": on_recycled_memory(
        JOBS["cast"], ["hyperinit", "transformers"], (speed("transformers", 1),)
    ),
}

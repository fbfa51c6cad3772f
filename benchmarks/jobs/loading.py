"""Loading from a local disk."""

from dataclasses import replace

from benchmarks.measure import MIB, Contender
from benchmarks.targets import Job, Target, on_recycled_memory, overhead, speed, time


def loader(label, name, cache="warm", **options):
    return Contender(label, "loading.load", (name, cache, *options.items()))


def whole_loads(cache):
    return [
        loader("hyperinit", "ours", cache),
        loader("hyperinit, mmap=True", "ours", cache, mmap=True),
        Contender("a plain threaded read", "machine.read_once", (cache,)),
        loader("transformers", "transformers", cache),
    ]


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


def under_trainers():
    runs = [(name, "fsdp", "new") for name in ("accelerate", "transformers", "fabric", "lightning")]
    runs += [("transformers", "fsdp", "pretrained")]
    runs += [(name, "tp", "pretrained") for name in ("accelerate", "fabric")]
    targets = [replace(overhead(", ".join(run)), at_most=256) for run in runs]
    runs += [("accelerate", "fsdp", "plain")]  # built without a block
    contenders = [Contender(", ".join(run), "trainers.until_the_first_step", run) for run in runs]
    return Job("One of two ranks, until the first step", contenders, tuple(targets))


JOBS = {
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
            speed("transformers", 1.2, "hyperinit, mmap=True"),
            time("hyperinit", 1 / 6, "1 of 8 by rows"),
            time("hyperinit", 1 / 4, "1 of 8 by columns"),
            Target(
                "1 of 8 by rows: bytes read, relative to the shard",
                lambda f: f["1 of 8 by rows"]["bytes_read"] / f["1 of 8 by rows"]["held"],
                at_most=1.1,
            ),
        ),
        charted=True,
        prepare="loading.save",
    ),
    "cast": Job(
        "Load with a cast to bfloat16",
        [
            loader("hyperinit", "ours", dtype="bfloat16"),
            loader("transformers", "transformers", dtype="bfloat16"),
        ],
        (speed("transformers", 1), overhead()),
        charted=True,
        prepare="loading.save",
    ),
    "experts": experts(),
    "cold": Job("Load, cold cache", whole_loads("cold"), charted=True, prepare="loading.save"),
    "merge": Job(
        "Merge two ranks' files into save_pretrained's",
        [Contender("hyperinit", "merging.ours"), Contender("in memory", "merging.in_memory")],
        (Target("hyperinit: peak, MiB", lambda f: f["hyperinit"]["peak"] / MIB, at_most=256),),
    ),
    "trainers": under_trainers(),
}
JOBS |= {
    "load-recycled": on_recycled_memory(
        JOBS["load"], ["hyperinit", "a plain threaded read"], (time("a plain threaded read", 1.2),)
    ),
    "cast-recycled": on_recycled_memory(
        JOBS["cast"], ["hyperinit", "transformers"], (speed("transformers", 1),)
    ),
}

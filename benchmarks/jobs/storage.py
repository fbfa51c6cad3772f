"""Loading from a throttled store. `benchmarks.store` has its latency and its limits."""

from importlib.util import find_spec

from benchmarks.measure import Contender
from benchmarks.store import TOTAL_RATE
from benchmarks.targets import Job, Target, overhead, speed

_LOADERS = {"hyperinit": "ours", "fsspec and safetensors": "fsspec"}
if find_spec("runai_model_streamer_s3"):
    _LOADERS["Run:ai's model streamer"] = "runai"


def alone(title, model):
    contenders = [Contender(k, "slow_storage.load", (v, model)) for k, v in _LOADERS.items()]
    near_the_limit = Target(
        "hyperinit: share of the store's limit",
        lambda f: f["hyperinit"]["held"] / f["hyperinit"]["seconds"] / TOTAL_RATE,
        at_least=0.9,
    )
    return Job(title, contenders, (near_the_limit, overhead()), prepare="slow_storage.save")


def together(title, layout):
    contenders = [
        Contender(f"share={share}", "slow_storage.on_four_ranks", (layout, share))
        for share in (True, False)
    ]
    read_once = Target(
        "share=True: bytes sent, relative to the files",
        lambda f: f["share=True"]["traffic"],
        at_most=1.1,
    )
    targets = (read_once, speed("share=False", 3, "share=True"))
    return Job(title, contenders, targets, prepare="slow_storage.save")


JOBS = {
    "store-big": alone("Slow store, 8 tensors of 16 MiB", "big"),
    "store-small": alone("Slow store, 2,048 tensors of 64 KiB", "small"),
    "share-replicas": together("Slow store, four replicas", "replicas"),
    "share-columns": together("Slow store, four column shards", "columns"),
}

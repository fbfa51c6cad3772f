"""Loading from a slow store: one process beside its peers, and four ranks that may share.

The clock starts with a model that has no weights, and with no connection open.
"""

import itertools
import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import fsspec
import safetensors.torch
import torch

import hyperinit
from benchmarks import store
from benchmarks.measure import MIB, clock, note, scratch
from hyperinit import Mesh, Shard, ShardPlan
from tests.ranks import report, results, run_ranks

# Square float32 matrices: their number and their width.
MODELS = {"big": (8, 2048), "small": (2048, 128), "shared": (12, 1024), "tiny": (4, 8)}
_FILES = 4
_RANKS = 4


def _layers(name):
    count, width = MODELS[name]
    return torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in range(count)))


def _files(name):
    return [f"{name}/model-{n:05}-of-{_FILES:05}.safetensors" for n in range(1, _FILES + 1)]


def _saved(folder, name):
    files = (safetensors.torch.load_file(folder / file) for file in _files(name))
    return {key: value for tensors in files for key, value in tensors.items()}


def save():
    for name in MODELS:
        (folder := scratch() / "store" / name).mkdir(parents=True)
        weights, index = iter(_layers(name).state_dict().items()), {}
        for file in _files(name):
            part = dict(itertools.islice(weights, MODELS[name][0] // _FILES))
            safetensors.torch.save_file(part, folder.parent / file)
            index |= dict.fromkeys(part, Path(file).name)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))


def _ours(model, url, name):
    hyperinit.load(model, f"{url}/store/{name}/model.safetensors.index.json")


def _fsspec(model, url, name):
    """All files in ranges at once. Whole files, the usual way, would have a connection each."""
    web, weights = fsspec.filesystem("http"), {}
    files = [f"{url}/store/{file}" for file in _files(name)]
    sizes = zip(files, web.sizes(files), strict=True)
    ranges = [(file, at, at + 4 * MIB) for file, size in sizes for at in range(0, size, 4 * MIB)]
    parts = web.cat_ranges(*map(list, zip(*ranges, strict=True)))
    for file in files:
        own = (part for part, each in zip(parts, ranges, strict=True) if each[0] == file)
        weights |= safetensors.torch.load(b"".join(own))
    model.load_state_dict(weights, assign=True)


def _runai(model, url, name):
    for variable in [each for each in os.environ if each.startswith("AWS_")]:
        del os.environ[variable]
    # Its S3 client would otherwise look for keys and a region in files and at a metadata address.
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_ACCESS_KEY_ID="none",
        AWS_SECRET_ACCESS_KEY="none",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ENDPOINT_URL=url,
        RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0",
    )
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        streamer.stream_files([f"s3://store/{file}" for file in _files(name)])
        model.load_state_dict(dict(streamer.get_tensors()), assign=True)


def load(loader, name):
    def empty(name):
        with hyperinit.init_empty_weights() if loader == "ours" else torch.device("meta"):
            return _layers(name)

    function, model = globals()[f"_{loader}"], empty(name)
    with store.serving(scratch()) as warming_up:
        function(empty("tiny"), warming_up.url, "tiny")
    with store.serving(scratch()) as served, clock():
        function(model, served.url, name)
    saved = _saved(scratch() / "store", name)
    assert all(value.equal(saved[key]) for key, value in model.state_dict().items())
    note(held=sum(each.nbytes for each in saved.values()), requests=served.requests.value)


def on_four_ranks(layout, share):
    """Notes the time and the peak of the rank with the most, and the bytes that the store sent."""
    folder = (scratch() / "store").resolve()
    with store.serving(folder) as served:
        outputs = run_ranks(__file__, _RANKS, served.url, folder, layout, share)
    figures = results(outputs, "load")
    note(**{name: max(each[name] for each in figures) for name in figures[0]})
    size = sum((folder / file).stat().st_size for file in _files("shared"))
    note(traffic=served.bytes.value / size, requests=served.requests.value)


def _run_rank(url, folder, layout, share):
    from benchmarks.measure import _memory

    rank, method = int(os.environ["RANK"]), os.environ["INIT_METHOD"]
    torch.distributed.init_process_group("gloo", method, timedelta(minutes=2), _RANKS, rank)
    plan = ShardPlan(Mesh(tp=_RANKS), {"*": Shard(1)}) if layout == "columns" else None
    for name in ("tiny", "shared"):
        model = hyperinit.init_empty_weights()(_layers)(name)
        index = f"{url}/{name}/model.safetensors.index.json"
        torch.distributed.barrier()
        Path("/proc/self/clear_refs").write_text("5")
        before, start = _memory("VmRSS"), time.perf_counter()
        hyperinit.load(model, index, plan=plan, share=share == "True")
        figures = {"seconds": time.perf_counter() - start, "peak": _memory("VmHWM") - before}
    for key, value in _saved(Path(folder), "shared").items():
        assert model.get_parameter(key).equal(value.chunk(_RANKS, 1)[rank] if plan else value)
    torch.distributed.destroy_process_group()
    return figures


if __name__ == "__main__":
    report({"load": lambda: _run_rank(*sys.argv[1:])})

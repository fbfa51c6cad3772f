"""Loading a Llama. The clock covers building the model, and then reading every page of it once."""

import accelerate
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from transformers import LlamaForCausalLM

import hyperinit
from benchmarks.initializing import TINY, deferred, llama, note_held
from benchmarks.llamas import MATRICES, SMALL
from benchmarks.machine import prepare_cache
from benchmarks.measure import clock, note, scratch
from hyperinit import Mesh, Shard, ShardPlan

_PAGE = 4096


def save():
    for name, sizes in {"llama": SMALL, "tiny": TINY}.items():
        model = hyperinit.materialize(deferred(llama, sizes), seed=0)
        model.save_pretrained(scratch() / name)
        dcp.save(model.state_dict(), checkpoint_id=scratch() / f"{name}.dcp")


def _on_meta(sizes):
    with torch.device("meta"):
        return llama(sizes)


def _ours(sizes, folder, split=None, **options):
    model = deferred(llama, sizes)
    if split is not None:
        options["plan"] = ShardPlan(Mesh(tp=8), dict.fromkeys(MATRICES, Shard(split)), rank=3)
    note(bytes_read=hyperinit.load(model, folder, **options).bytes_read)
    return model


def _ours_dcp(sizes, folder):
    return _ours(sizes, folder.with_suffix(".dcp"))


def _transformers(sizes, folder, dtype="float32"):
    return LlamaForCausalLM.from_pretrained(folder, dtype=dtype)


def _accelerate(sizes, folder):
    with accelerate.init_empty_weights():
        model = llama(sizes)
    return accelerate.load_checkpoint_and_dispatch(model, str(folder), {"": "cpu"})


def _safetensors(sizes, folder):
    model = _on_meta(sizes)
    model.load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"), assign=True)
    return model


def _dcp(sizes, folder):
    model = _on_meta(sizes).to_empty(device="cpu")
    dcp.load(model.state_dict(), checkpoint_id=folder.with_suffix(".dcp"))
    return model


def load(loader, cache, *options):
    def run(sizes, name):
        model = globals()[f"_{loader}"](sizes, scratch() / name, **dict(options))
        for weight in model.parameters():
            weight.data.view(-1)[:: _PAGE // weight.element_size()].max()
        return model

    run(TINY, "tiny")
    prepare_cache(cache)
    with clock():
        model = run(SMALL, "llama")
    note_held(model)

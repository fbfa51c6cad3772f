"""Load SmolLM2 under FSDP2 and under tensor parallelism, and generate the same text with both.

    python examples/load_sharded.py

It needs torch and transformers, and downloads 270 MB. It starts three ranks on this machine's CPU,
one for each of the model's key-value heads. Each reads only its own shard.
"""

import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import hyperinit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"]
PROMPT = "The capital of France is"
RANKS = 3


def fsdp(model, mesh):
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh, reshard_after_forward=False)


def tensor_parallel(model, mesh):
    columns = ["*.q_proj", "*.k_proj", "*.v_proj", "*.gate_proj", "*.up_proj"]
    rows = ["*.o_proj", "*.down_proj"]
    splits = dict.fromkeys(columns, ColwiseParallel()) | dict.fromkeys(rows, RowwiseParallel())
    for layer in model.model.layers:
        parallelize_module(layer, mesh, splits)
    parallelize_module(model.model.embed_tokens, mesh, RowwiseParallel(input_layouts=Replicate()))
    parallelize_module(model.lm_head, mesh, ColwiseParallel(output_layouts=Replicate()))


def generate(model, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    return tokenizer.decode(model.eval().generate(**prompt, max_new_tokens=8, do_sample=False)[0])


def run_rank(rank, store, folder, expected):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    for shard in (fsdp, tensor_parallel):
        with hyperinit.init_empty_weights():
            model = LlamaForCausalLM(LlamaConfig.from_pretrained(folder))
        shard(model, mesh)
        report = hyperinit.load(model, folder)

        text = generate(model, folder)
        if rank == 0:
            print(f"{shard.__name__}: {text!r} (rank 0 read {report.bytes_read / 1e6:.0f} MB)")
        if text != expected:
            sys.exit(f"Rank {rank} generated {text!r}.")
    dist.destroy_process_group()


def main():
    folder = snapshot_download(MODEL, allow_patterns=FILES)
    expected = generate(LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32), folder)
    print(f"from_pretrained: {expected!r}", flush=True)

    # The ranks meet through a file and talk over the loopback interface.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as meeting:
        store = Path(meeting, "store").as_uri()
        arguments = (store, folder, expected)
        # A spawned rank finalises Python at its end, and there gloo's threads can abort it.
        torch.multiprocessing.start_processes(run_rank, arguments, RANKS, start_method="forkserver")


if __name__ == "__main__":
    main()

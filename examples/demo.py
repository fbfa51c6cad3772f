"""The main job: build a Llama without weights, shard it over two processes, fill it, and train.

Run it with ``python examples/demo.py``. It needs PyTorch and transformers.
"""

import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import hyperinit

RANKS = 2
MIB = 2**20
CONFIG = LlamaConfig(
    vocab_size=32000,
    hidden_size=768,
    intermediate_size=2048,
    num_hidden_layers=8,
    num_attention_heads=12,
)


def build(mesh=None):
    with hyperinit.init_empty_weights():
        model = LlamaForCausalLM(CONFIG)
    if mesh is not None:
        for layer in model.model.layers:
            fully_shard(layer, mesh=mesh)
        fully_shard(model, mesh=mesh)
    return model


def peak_memory():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def run_rank(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))

    start, memory = time.perf_counter(), peak_memory()
    model = hyperinit.materialize(build(mesh), seed=0)
    seconds, memory = time.perf_counter() - start, peak_memory() - memory
    held = sum(weight.to_local().nbytes for weight in model.parameters())

    alone = hyperinit.materialize(build(), seed=0)
    pairs = zip(model.parameters(), alone.parameters(), strict=True)
    equal = [torch.equal(ours.full_tensor(), theirs) for ours, theirs in pairs]

    tokens = torch.arange(32).reshape(1, 32)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        loss_after = model(tokens, labels=tokens).loss
        loss_alone = alone(tokens, labels=tokens).loss

    reports = [None] * RANKS
    report = f"{held / MIB:.0f} MiB in {seconds:.2f} s, peak memory +{memory / MIB:.0f} MiB"
    dist.all_gather_object(reports, report)
    dist.destroy_process_group()
    if rank == 0:
        total = sum(weight.nbytes for weight in alone.parameters())
        print(f"A Llama of {alone.num_parameters() / 1e6:.0f}M parameters ({total / MIB:.0f} MiB)")
        for number, report in enumerate(reports):
            print(f"  rank {number}: {report}")
        print(f"  equal to one process, bit for bit: {sum(equal)} of {len(equal)} weights")
        print(f"  loss: {loss.item():.4f} (one process: {loss_alone:.4f})")
        print(f"  loss after one step: {loss_after:.4f}")
    if not all(equal):
        sys.exit("The shards differ from the weights of one process.")


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store").as_uri()
        # A spawned rank finalises Python at its end, and there gloo's threads can abort it.
        torch.multiprocessing.start_processes(run_rank, (store,), RANKS, start_method="forkserver")

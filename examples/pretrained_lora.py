"""Start from published weights: add LoRA, shard over two processes, read only each one's part.

Run it with ``python examples/pretrained_lora.py [MODEL]``. It needs PyTorch, transformers and PEFT.
If the hub cannot be reached, a small model is saved on the spot and used instead.
"""

import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, logging

import hyperinit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANKS = 2
TOKENS = torch.arange(100, 132)[None]


def run_rank(rank, name, store, expected_loss):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))

    with hyperinit.init_empty_weights():
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)  # only headers
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))
    for layer in model.get_base_model().model.layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    hyperinit.materialize(model, seed=0)  # this rank's bytes, and its part of the adapter

    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    losses = []
    for _ in range(2):
        loss = model(TOKENS, labels=TOKENS).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    held = sum(each.to_local().nbytes for each in model.parameters())
    whole = sum(each.nbytes for each in model.parameters())
    dist.destroy_process_group()
    if rank == 0:
        print(f"  rank 0 holds {held / 2**20:.0f} of {whole / 2**20:.0f} MiB")
        print(
            f"  first loss: {losses[0]:.6f} (from_pretrained in one process: {expected_loss:.6f})"
        )
        print(f"  loss after one step: {losses[1]:.6f}")
    if abs(losses[0] - expected_loss) > 1e-5:
        sys.exit("The first loss differs from that of plain from_pretrained.")


def published_or_saved_now(folder):
    try:
        AutoConfig.from_pretrained(MODEL)
    except OSError:
        print(f"{MODEL} cannot be reached, so a small Llama is saved in its place.")
        sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
        LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2)).save_pretrained(folder)
        return str(folder)
    return MODEL


def plain_loss(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        return model(TOKENS, labels=TOKENS).loss.item()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    logging.disable_progress_bar()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        name = sys.argv[1] if sys.argv[1:] else published_or_saved_now(Path(folder, "model"))
        print(f"{name} with LoRA, on {RANKS} processes")
        arguments = (name, Path(folder, "store").as_uri(), plain_loss(name))
        # A spawned rank finalises Python at its end, and there gloo's threads can abort it.
        torch.multiprocessing.start_processes(run_rank, arguments, RANKS, start_method="forkserver")

"""A small Llama, ten batches, and the plain loop that every trainer is compared with."""

import hashlib

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

import hyperinit

SEED, STEPS, BATCH, RATE = 7, 10, 6, 0.01
TOKENS = torch.randint(20, (STEPS * BATCH, 8), generator=torch.Generator().manual_seed(0))


def config():
    return LlamaConfig(
        vocab_size=41,  # Shards are uneven on two ranks and on three.
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        pad_token_id=0,
        tie_word_embeddings=True,
        use_cache=False,
    )


def deferred(pretrained=None, **options):
    with hyperinit.init_empty_weights():
        if pretrained:
            return LlamaForCausalLM.from_pretrained(pretrained, **options).train()
        return LlamaForCausalLM(config())


def fsdp(model, mesh=None, **options):
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh, **options)
    return model


def tensor_parallel(model, mesh):
    columns = ["*.q_proj", "*.k_proj", "*.v_proj", "*.gate_proj", "*.up_proj"]
    rows = ["*.o_proj", "*.down_proj"]
    splits = dict.fromkeys(columns, ColwiseParallel()) | dict.fromkeys(rows, RowwiseParallel())
    for layer in model.model.layers:
        parallelize_module(layer, mesh, splits)
    return model


def optimizer_of(model):
    return torch.optim.AdamW(model.parameters(), RATE, weight_decay=0.0)


def scheduler_of(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / STEPS)


def world_size():
    return dist.get_world_size() if dist.is_initialized() else 1


def batch(step, whole=False):
    """This rank's part of a batch. Under tensor parallelism every rank takes all of it."""
    tokens = TOKENS[step * BATCH : (step + 1) * BATCH]
    return tokens if whole or world_size() == 1 else tokens.chunk(world_size())[dist.get_rank()]


def mean(loss):
    loss = loss.detach().float().clone()
    if world_size() > 1:
        dist.all_reduce(loss)
    return loss.item() / world_size()


def train(model, optimizer, scheduler, steps=range(STEPS), backward=None, whole=False):
    losses = []
    for step in steps:
        tokens = batch(step, whole)
        loss = model(tokens, labels=tokens).loss
        (backward or torch.Tensor.backward)(loss)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(mean(loss))
    return losses


def state_of(model):
    """A digest of all the weights in float32, and which part of them this rank holds."""
    digest, held, total = hashlib.sha256(), 0, 0
    for weight in model.parameters():
        is_sharded = isinstance(weight, DTensor)
        whole = weight.full_tensor() if is_sharded else weight
        digest.update(whole.detach().float().numpy().tobytes())
        held += (weight.to_local() if is_sharded else weight).numel()
        total += weight.numel()
    return {"weights": digest.hexdigest(), "share": held / total}


def plain_run(model):
    optimizer = optimizer_of(model)
    return {**state_of(model), "losses": train(model, optimizer, scheduler_of(optimizer))}

"""Trains and saves with DeepSpeed's ZeRO, and saves with Megatron-Core, on two ranks."""

import multiprocessing
import os
import sys
from pathlib import Path
from unittest import mock

os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=os.environ["RANK"], TORCHDYNAMO_DISABLE="1")

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils.zero_to_fp32 import convert_zero_checkpoint_to_fp32_state_dict
from torch import nn

folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
dist.init_process_group("gloo", os.environ["INIT_METHOD"], rank=rank, world_size=2)


class Net(nn.Module):
    """Sizes that two ranks cannot share evenly, a tie, frozen weights and buffers."""

    def __init__(self):
        super().__init__()
        self.embedding, self.frozen = nn.Embedding(7, 3), nn.Linear(3, 5).requires_grad_(False)
        self.inner, self.head = nn.Linear(5, 3), nn.Linear(3, 7)
        self.head.weight = self.embedding.weight
        self.cube = nn.Parameter(torch.randn(3, 3, 5))
        self.register_buffer("scale", torch.rand(3))
        self.register_buffer("steps", torch.tensor(5))

    def forward(self, tokens):
        hidden = self.inner(self.frozen(self.embedding(tokens)))
        return self.head(hidden).sum() + self.cube.square().sum()


def save_with_deepspeed(stage, bfloat16):
    torch.manual_seed(0)
    model = Net()
    trained = [each for each in model.parameters() if each.requires_grad]
    groups = [{"params": [p for p in trained if (p.ndim > 1) == big]} for big in (True, False)]
    buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "sub_group_size": 20}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": stage, **buckets},
        "bf16": {"enabled": bfloat16},
    }
    optimizer = torch.optim.Adam(groups, lr=0.1)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    engine.backward(engine(torch.tensor([rank, 3])))
    engine.step()
    engine.save_checkpoint(folder / f"zero{stage}")
    if rank == 0:
        convert_zero_checkpoint_to_fp32_state_dict(
            folder / f"zero{stage}", folder / f"fp32_{stage}"
        )


def save_with_megatron():
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    # Megatron would spawn a process for this queue, which would run this script again.
    filesystem_async._results_queue = multiprocessing.get_context("fork").Manager().Queue()
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    config = TransformerConfig(
        num_layers=2,
        hidden_size=8,
        num_attention_heads=2,
        ffn_hidden_size=12,
        gated_linear_unit=True,
        tensor_model_parallel_size=2,
        use_cpu_initialization=True,
    )
    torch.manual_seed(0)
    model = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=10, max_sequence_length=4)
    (folder / "megatron").mkdir(exist_ok=True)
    dist_checkpointing.save(
        {"model": model.sharded_state_dict(), "iteration": 3, "loss_scale": torch.ones(1)},
        folder / "megatron",
    )
    whole = dist_checkpointing.load_plain_tensors(str(folder / "megatron"))
    if rank == 0:
        torch.save(whole, folder / "megatron.pt")


# DeepSpeed would compile an operator for shared memory, and Megatron expects a GPU when it saves.
with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):
    for stage, bfloat16 in [(1, False), (2, True), (3, True)]:
        save_with_deepspeed(stage, bfloat16)
with mock.patch.multiple(torch.cuda, synchronize=mock.DEFAULT, current_device=lambda: "cpu"):
    save_with_megatron()
dist.barrier()
dist.destroy_process_group()

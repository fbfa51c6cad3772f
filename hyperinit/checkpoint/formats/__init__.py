"""The plugin with the built-in formats. They are imported when a checkpoint is first opened."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from hyperinit.checkpoint.formats.interface import CheckpointFormat


# The same marker as `hyperinit.hookimpl`, which this layer cannot import.
@pluggy.HookimplMarker("hyperinit")
def hyperinit_checkpoint_formats() -> list[CheckpointFormat]:
    from hyperinit.checkpoint.formats.deepspeed import DeepSpeed
    from hyperinit.checkpoint.formats.llama import Llama, LlamaDifference
    from hyperinit.checkpoint.formats.mindspore_distributed import MindSporeDistributed
    from hyperinit.checkpoint.formats.mindspore_save import MindSporeSave
    from hyperinit.checkpoint.formats.mindspore_unified import MindSporeUnified
    from hyperinit.checkpoint.formats.paddle_distributed import PaddleDistributed
    from hyperinit.checkpoint.formats.paddle_ranks import PaddleRanks
    from hyperinit.checkpoint.formats.paddle_save import PaddleSave
    from hyperinit.checkpoint.formats.safetensors import Safetensors
    from hyperinit.checkpoint.formats.safetensors_ranks import SafetensorsRanks
    from hyperinit.checkpoint.formats.torch_distributed import TorchDistributed
    from hyperinit.checkpoint.formats.torch_ranks import TorchRanks
    from hyperinit.checkpoint.formats.torch_save import TorchSave

    # The first that recognises a path reads it. Paddle's takes any pickle, so it comes last.
    return [
        SafetensorsRanks(),
        Safetensors(),
        TorchSave(),
        TorchDistributed(),
        Llama(),
        LlamaDifference(),
        MindSporeSave(),
        MindSporeDistributed(),
        MindSporeUnified(),
        PaddleDistributed(),
        PaddleRanks(),
        DeepSpeed(),
        TorchRanks(),
        PaddleSave(),
    ]

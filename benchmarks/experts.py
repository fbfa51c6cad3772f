"""One rank of 4 loads a layer of GPT-OSS 20B's experts: 796 million values, as bfloat16."""

import math
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
from safetensors.numpy import save_file

import hyperinit
from benchmarks.initializing import note_held
from benchmarks.measure import clock, note, scratch
from hyperinit import Mesh, Shard, ShardPlan

EXPERTS, RANKS = 32, 4
SHAPES = {"gate_up": (2880, 5760), "down": (2880, 2880)}


def _bfloat16(name, shape):
    return {f"{n}.{name}": np.ones(shape, ml_dtypes.bfloat16) for n in range(EXPERTS)}


def _float8(name, shape):
    blocks = [math.ceil(size / 128) for size in shape]
    values = {f"{n}.{name}": np.ones(shape, ml_dtypes.float8_e4m3fn) for n in range(EXPERTS)}
    return values | {f"{key}_scale_inv": np.ones(blocks, np.float32) for key in values}


def _mxfp4(name, shape):
    scales = np.full((EXPERTS, shape[1], shape[0] // 32), 127, np.uint8)
    return {f"{name}_blocks": np.ones((*scales.shape, 16), np.uint8), f"{name}_scales": scales}


def _load(folder, dim):
    with hyperinit.init_empty_weights():
        shapes = {name: (EXPERTS, *shape) for name, shape in SHAPES.items()}
        model = torch.nn.ParameterDict(
            {name: torch.empty(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
        )
    stored = hyperinit.open_checkpoint(folder)
    if "0.down" in stored:
        stored = {
            name: hyperinit.concat([stored[f"{n}.{name}"][None] for n in range(EXPERTS)], 0)
            for name in SHAPES
        }
    plan = ShardPlan(Mesh(ep=RANKS), {"*": Shard(dim)}, rank=1)
    note(bytes_read=hyperinit.load(model, stored, plan=plan).bytes_read)
    return model


def load(scheme, dim):
    stored_as = {"bfloat16": _bfloat16, "float8": _float8, "mxfp4": _mxfp4}[scheme]
    with tempfile.TemporaryDirectory(dir=scratch()) as folder:
        file = Path(folder, "model.safetensors")
        save_file({k: v for each in SHAPES.items() for k, v in stored_as(*each).items()}, file)
        note(own_bytes=file.stat().st_size / RANKS)
        with clock():
            model = _load(folder, dim)
    note_held(model)

"""Listing the shapes of DeepSeek-V3's 92,000 tensors, with no framework imported."""

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

import hyperinit
from benchmarks.measure import clock, note, scratch


def _ours(folder):
    return {name: tensor.shape for name, tensor in hyperinit.open_checkpoint(folder).items()}


def _safetensors(folder):
    shapes = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "np") as file:
            names = file.keys()
            shapes |= {name: file.get_slice(name).get_shape() for name in names}
    return shapes


def shapes(reader):
    read = globals()[f"_{reader}"]
    (tiny := scratch() / "one tensor").mkdir(exist_ok=True)
    save_file({"weight": np.ones(1)}, tiny / "model.safetensors")
    read(tiny)
    with clock():
        found = read(scratch() / "deepseek")
    note(tensors=len(found))

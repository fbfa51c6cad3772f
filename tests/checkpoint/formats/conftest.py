from pathlib import Path

import pytest

from tests.checkpoint.formats.torch_arrays import arrays
from tests.ranks import run_ranks


@pytest.fixture(scope="session")
def torch():
    import torch

    torch.manual_seed(0)
    return torch


@pytest.fixture(scope="session")
def saved_by_ranks(torch, tmp_path_factory):
    """The folder in which four real PyTorch ranks saved, and the whole tensors."""
    folder = tmp_path_factory.mktemp("dcp")
    whole = {
        "ten_rows": torch.randn(10, 3),
        "six_rows": torch.randn(6, 3).bfloat16(),
        "columns": torch.randn(3, 7),
        "grid": torch.randn(5, 7, 2),
        "twice": torch.arange(18).reshape(9, 2),
        "half_replicated": torch.randn(2, 5).to(torch.float8_e4m3fn),
        "transposed": torch.randn(3, 4).T,
        "scalar": torch.tensor(True),
        "empty": torch.empty(0, 2),
    }
    torch.save(whole, folder / "whole.pt")
    run_ranks(Path(__file__).with_name("torch_ranks.py"), 4, folder)
    return folder, arrays(torch.load(folder / "whole.pt"))

"""`share=True` on real processes, through each framework's own collectives."""

import pytest
from safetensors.numpy import save_file

from tests.checkpoint.loading import sharing_ranks
from tests.platforms.mindspore.cluster import run_cluster
from tests.platforms.paddle.launch import run_paddle_ranks
from tests.ranks import results, run_ranks

LAUNCHERS = {"torch": run_ranks, "paddle": run_paddle_ranks, "mindspore": run_cluster}
BYTES = sharing_ranks.ROWS * sharing_ranks.COLUMNS * 4


@pytest.mark.parametrize(
    ("framework", "size"),
    [
        pytest.param(name, 4 if name == "torch" else 2, marks=pytest.mark.backend(name))
        for name in LAUNCHERS
    ],
)
def test_on_real_ranks(tmp_path, framework, size):
    save_file({"weight": sharing_ranks.table()}, tmp_path / "table.safetensors")
    save_file({"weight": sharing_ranks.table()[::-1].copy()}, tmp_path / "reversed.safetensors")
    outputs = LAUNCHERS[framework](sharing_ranks.__file__, size, framework, tmp_path, size)
    for check in ("replicas", "columns", *["hsdp"] * (framework == "torch")):
        reads = results(outputs, check)
        assert sum(reads) == pytest.approx(BYTES, rel=0.01), check
        assert max(reads) < 1.4 * BYTES / size, check
    for rank, (kind, message) in enumerate(results(outputs, "failure")):
        assert (kind, "absent.safetensors" in message) == ("CheckpointNotFoundError", True)
        assert message.startswith("Rank 1 failed") == (rank != 1)
    assert sum(results(outputs, "other checkpoints")) == pytest.approx(2 * BYTES, rel=0.01)
    assert results(outputs[:1] + outputs[2:], "death") == [True] * (size - 1)

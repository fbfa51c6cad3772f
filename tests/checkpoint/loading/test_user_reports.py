"""What went wrong for people who loaded checkpoints with other tools."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from hyperinit import HyperinitError, Mesh, Shard, ShardPlan, init_empty_weights, load, materialize
from tests.checkpoint.checks import LFS_POINTER
from tests.checkpoint.loading.toys import assert_holds, drawn, is_untouched, model_for, numbers
from tests.toy import Model

pytestmark = pytest.mark.usefixtures("_toy")
needs_torch = pytest.mark.backend("torch")


def rows(ranks, rank, pattern="*"):
    return ShardPlan(Mesh(tp=ranks), {pattern: Shard(0)}, rank)


@needs_torch
def test_embeddings_tied_in_the_block_stay_one_object(tmp_path):  # accelerate#3668
    from torch import nn

    with init_empty_weights():
        model = nn.Sequential(nn.Embedding(6, 4), nn.Embedding(6, 4))
        model[1].weight = weight = model[0].weight
        weight.tag = "x"
    save_file({"1.weight": numbers(6, 4)}, tmp_path / "model.safetensors")
    load(model, tmp_path)
    assert model[0].weight is model[1].weight is weight
    assert (weight.tolist(), weight.tag) == (numbers(6, 4).tolist(), "x")


@needs_torch
@pytest.mark.parametrize("include_buffers", [False, True])
def test_a_rotary_buffer_is_right_after_loading(include_buffers, tmp_path):  # torchtitan#4783
    import torch

    with init_empty_weights(include_buffers):
        model = torch.nn.Linear(8, 8, bias=False)
        model.register_buffer("inv_freq", 10000 ** -(torch.arange(0, 8, 2) / 8), persistent=False)
    save_file({"weight": numbers(8, 8)}, tmp_path / "model.safetensors")
    load(model, tmp_path, dtype="bfloat16")
    assert model.inv_freq.tolist() == pytest.approx([1, 0.1, 0.01, 0.001])


@needs_torch
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("size", "held"), [(10, [3, 3, 3, 1]), (6, [2, 2, 2, 0])])
def test_uneven_rows_load_from_a_distributed_checkpoint(size, held, tmp_path):  # pytorch#110762
    import torch
    import torch.distributed.checkpoint as dcp

    whole = torch.from_numpy(numbers(size, 2))
    dcp.save({"w": whole}, checkpoint_id=tmp_path)
    for rank, expected in enumerate(whole.split(held)):
        load(model := Model({"w": drawn(size, 2)}), tmp_path, plan=rows(4, rank))
        assert_holds(model, {"w": expected.numpy()})


@needs_torch
def test_a_parameter_that_the_file_lacks_is_named_or_initialised(tmp_path):  # accelerate#1528
    import torch

    @init_empty_weights()
    def build():
        return torch.nn.Linear(4, 3)

    torch.save({"weight": torch.ones(3, 4)}, tmp_path / "model.pt")
    with pytest.raises(HyperinitError, match="lacks 'bias'"):
        load(model := build(), tmp_path)
    assert model.weight.is_meta
    assert load(model, tmp_path, missing="init", seed=0).initialized == ["bias"]
    assert torch.equal(model.bias, materialize(build(), seed=0).bias)


@pytest.mark.parametrize(
    "prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."]
)
@pytest.mark.parametrize(
    "names", [["fc.weight"], ["module.weight"], ["weight", "module.weight", "module.module.weight"]]
)
def test_wrappers_prefixes_load_beside_a_real_module(prefix, names):  # train-llm-from-scratch#36
    weights = {name: numbers(2, start=10 * n) for n, name in enumerate(names)}
    load(model := model_for(weights), {prefix + name: each for name, each in weights.items()})
    assert_holds(model, weights)


@pytest.mark.parametrize("name", ["model.safetensors", "model.pth"])
def test_an_lfs_pointer_is_called_one(name, tmp_path):  # OmniParser#34
    (tmp_path / name).write_bytes(LFS_POINTER)
    with pytest.raises(HyperinitError, match=f"{name}.*git lfs pull"):
        load(Model({"w": drawn(2)}), tmp_path / name)


@pytest.mark.parametrize("rank", [0, 1])
def test_every_rank_refuses_a_file_that_is_cut_off(rank, tmp_path):  # OmniParser#34
    save_file({"w": numbers(8, 4)}, file := tmp_path / "model.safetensors")
    size = file.write_bytes(file.read_bytes()[:-8])
    with pytest.raises(HyperinitError, match=r"model\.safetensors") as caught:
        load(model := Model({"w": drawn(8, 4)}), file, plan=rows(2, rank))
    assert all(str(each) in str(caught.value) for each in (size, size + 8))
    assert is_untouched(model)


@needs_torch
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_two_consolidated_files_load_on_any_ranks(ranks, tmp_path):  # llama#415
    import torch

    dims = {"tok_embeddings.weight": 1, "layers.0.wq.weight": 0, "layers.0.wo.weight": 1}
    weights = {name: numbers(8, 8, start=100 * n) for n, name in enumerate(dims)}
    norm = {"norm.weight": numbers(8)}

    def part(count, number):
        return {**norm, **{n: np.split(w, count, dims[n])[number] for n, w in weights.items()}}

    for number in range(2):
        shard = {name: torch.tensor(values) for name, values in part(2, number).items()}
        torch.save(shard, tmp_path / f"consolidated.{number:02}.pth")
    for rank in range(ranks):
        plan = ShardPlan(Mesh(tp=ranks), {name: Shard(dim) for name, dim in dims.items()}, rank)
        load(model := model_for(weights | norm), tmp_path, plan=plan)
        assert_holds(model, part(ranks, rank))


def test_an_empty_folder_holds_no_checkpoint(tmp_path):  # llama#415
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        load(Model({"w": drawn(2)}), tmp_path)


def test_a_fused_weight_is_split_by_its_segments():  # ColossalAI#817
    plan = ShardPlan(Mesh(tp=2), {"qkv": Shard(0, segments=(4, 4, 4))}, 0)
    load(model := Model({"qkv": drawn(12)}), {"qkv": numbers(12)}, plan=plan)
    assert model["qkv"].tolist() == [0, 1, 4, 5, 8, 9]


@pytest.mark.parametrize(("saved", "built"), [(10, 12), (12, 10)])
def test_a_padded_vocabulary_is_refused_or_overlaps(saved, built):  # Chinese-Transformer-XL#3
    stored, shards = {"embed": numbers(saved, 4)}, []
    for rank in range(4):
        model, plan = Model({"embed": drawn(built, 4)}), rows(4, rank)
        with pytest.raises(HyperinitError, match=rf"\({built}, 4\).*\({saved}, 4\)"):
            load(model, stored, plan=plan)
        load(model, stored, plan=plan, mismatched="overlap", seed=0)
        shards.append(model["embed"])
    expected = materialize(Model({"embed": drawn(built, 4)}), seed=0)["embed"]
    expected[:10] = stored["embed"][:10]
    np.testing.assert_array_equal(np.concatenate(shards), expected)


@pytest.mark.backend("torch", "paddle")
def test_a_prelu_slope_reaches_paddle(tmp_path):  # X2Paddle#654
    import paddle
    import torch

    torch.save(torch.nn.PReLU(init=0.1).state_dict(), tmp_path / "model.pt")
    with init_empty_weights():
        layer = paddle.nn.PReLU()
    load(layer, tmp_path)
    assert layer(paddle.to_tensor([[-1.0]])).item() == pytest.approx(-0.1)

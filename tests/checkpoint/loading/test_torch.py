"""PyTorch's wrappers, and models that were not deferred by us."""

import pytest

from hyperinit import HyperinitError, ShardedTensorLoader, init_empty_weights, load

pytestmark = pytest.mark.backend("torch")


@pytest.fixture
def models():
    from tests.checkpoint.loading import torch_models

    return torch_models


def test_a_model_from_the_meta_device_loads_if_nothing_needs_a_recipe(models):
    import torch

    def build():
        return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))

    saved = build().state_dict()
    with torch.device("meta"):
        model, language = build(), models.Language()
    load(model, {name: each for name, each in saved.items() if "num_batches" not in name})
    models.assert_equal(model.state_dict(), saved)
    with pytest.raises(HyperinitError, match="'table'"):
        load(language, models.trained().state_dict())
    assert language.embed.weight.is_meta


def test_a_model_from_to_empty_loads(models):
    import torch

    saved, model = torch.nn.Linear(3, 4), models.deferred(torch.nn.Linear, 3, 4)
    load(model.to_empty(device="cpu"), saved.state_dict())
    models.assert_equal(model.state_dict(), saved.state_dict())


def test_an_optimizer_keeps_its_parameters_and_no_generator_moves(models):
    import torch

    saved = models.trained()
    for model in (models.deferred(), models.trained(seed=1)):
        parameters, state = list(model.parameters()), torch.get_rng_state()
        load(model, saved.state_dict())
        models.assert_equal(parameters, list(saved.parameters()))
        assert all(each.requires_grad and each.is_leaf for each in parameters)
        assert torch.equal(torch.get_rng_state(), state)


def test_tied_views_of_one_storage_are_read_once(models, tmp_path):
    import torch

    saved = models.trained()
    torch.save({"state_dict": saved.state_dict(), "epoch": 3}, tmp_path / "last.ckpt")
    report = load(models.deferred(), tmp_path)
    assert report.bytes_read == sum(each.nbytes for each in [*saved.parameters(), saved.offset])


def test_the_last_pipeline_stage_loads_the_embedding_that_it_deleted(models):
    saved, stage = models.trained().state_dict(), models.deferred()
    del saved["head.weight"], stage.embed, stage.blocks[0]
    load(stage, saved, rename={"blocks.0": "blocks.1"}, unexpected="ignore")
    models.assert_equal(stage.head.weight, saved["embed.weight"])
    models.assert_equal(stage.blocks[0].up.weight, saved["blocks.1.up.weight"])


def test_wrappers_may_be_on_either_side(models):
    import torch
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def wrapped(model):
        model.blocks[0] = checkpoint_wrapper(model.blocks[0])
        model.blocks[1] = torch.compile(model.blocks[1], backend="eager")
        return torch.nn.DataParallel(model)

    expected = models.trained().state_dict()
    for stored in (expected, dict(wrapped(models.trained()).state_dict())):
        for model in (models.deferred(), wrapped(models.deferred())):
            load(model, stored)
            models.assert_equal(list(model.state_dict().values()), list(expected.values()))


def test_a_peft_model_loads_its_base_and_then_its_adapter(models, tmp_path):
    import peft

    def adapted(model):
        config = peft.LoraConfig(r=2, target_modules=["up"], init_lora_weights=False)
        return peft.get_peft_model(model, config)

    base, saved = models.trained().state_dict(), adapted(models.trained())
    saved.save_pretrained(tmp_path, save_embedding_layers=False)
    with init_empty_weights():
        model = adapted(models.Language())
    assert len(load(model, base, missing={"*.lora_*": "skip"}).missing) == 4
    assert len(load(model, tmp_path, missing="skip").loaded) == 4
    models.assert_equal(model(models.TOKENS), saved(models.TOKENS))


def test_tensors_without_values_are_refused(models):
    import torch

    empty = models.deferred(torch.nn.Linear, 2, 2)
    with pytest.raises(HyperinitError, match="meta tensor"):
        load(torch.nn.Linear(2, 2), empty.state_dict())
    with pytest.raises(HyperinitError, match="meta tensor"):
        ShardedTensorLoader(empty.weight, 2, 0)


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_a_quantised_tensor_is_refused_by_name(models, tmp_path):
    import torch

    stored = {"weight": torch.quantize_per_tensor(torch.ones(2, 2), 0.1, 0, torch.qint8)}
    torch.save(stored, tmp_path / "model.pt")
    for checkpoint in (stored, tmp_path):
        with pytest.raises(HyperinitError, match=r"'weight' .*qint8"):
            load(torch.nn.Linear(2, 2, bias=False), checkpoint)


@pytest.mark.parametrize("mode", ["set", "add"])
def test_numbered_shards_fill_a_strided_bfloat16_parameter(mode, models):
    import torch

    target = torch.nn.Parameter(torch.ones(4, 5, dtype=torch.bfloat16).T)
    whole = torch.randn(5, 4, generator=torch.Generator().manual_seed(0))
    loader = ShardedTensorLoader(target, 3, 0, mode)
    for shard_id, shard in enumerate(whole.chunk(3)):
        loader.load_shard(shard_id, shard)
    models.assert_equal(target, (whole + (mode == "add")).bfloat16())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_damaged_chunk_is_found_before_anything_is_written(models, tmp_path):
    import torch
    import torch.distributed.checkpoint as dcp

    dcp.save({"weight": torch.ones(2, 2), "bias": torch.ones(2)}, checkpoint_id=tmp_path)
    chunks = dcp.FileSystemReader(tmp_path).read_metadata().storage_data
    [last] = [where for index, where in chunks.items() if index.fqn == "bias"]
    with (tmp_path / last.relative_path).open("r+b") as file:
        file.seek(last.offset)
        file.write(bytes(last.length))
    with pytest.raises(HyperinitError, match=last.relative_path):
        load(model := models.deferred(torch.nn.Linear, 2, 2), tmp_path)
    assert model.weight.is_meta

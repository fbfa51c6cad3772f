"""Checks on the edges of the trainers. Each asserts, in a rank."""

from unittest import mock

import lightning
import pytest
import torch
import torch.distributed.checkpoint as dcp
from accelerate import FullyShardedDataParallelPlugin
from lightning.fabric.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from transformers import TrainingArguments

import hyperinit
from hyperinit.trainers.accelerate import Accelerator
from hyperinit.trainers.lightning import Fabric, Materialize
from hyperinit.trainers.transformers import Trainer
from tests.trainers import runs, task
from tests.trainers.cpu_fsdp import fresh_accelerate


def weights_of_the_seed():
    return task.state_of(hyperinit.materialize(task.deferred(), seed=task.SEED))


@fresh_accelerate()
def other_models_are_left_to_the_trainer():
    model = nn.Linear(2, 2)
    weight, generator = model.weight.clone(), torch.get_rng_state()
    assert Accelerator(cpu=True).prepare(model).weight.equal(weight)
    assert torch.get_rng_state().equal(generator)
    with pytest.raises(NotImplementedError, match="Cannot copy out of meta tensor"):
        Accelerator(cpu=True).prepare(nn.Linear(2, 2, device="meta"))


@fresh_accelerate()
def a_reference_model_is_filled_for_evaluation():
    accelerator = Accelerator(cpu=True, seed=task.SEED)
    model = accelerator.prepare_model(task.deferred(), evaluation_mode=True)
    assert task.state_of(model) == weights_of_the_seed()


@fresh_accelerate()
def it_combines_with_another_trainer():
    class Other(Trainer.__base__):
        def compute_loss(self, *args, **kwargs):
            return torch.tensor(5.0), torch.zeros(1, 1)

    class Both(Trainer, Other):
        pass

    rows = [{"input_ids": row, "labels": row} for row in task.TOKENS[:1]]
    trainer = Both(task.deferred(), TrainingArguments("out", use_cpu=True, seed=task.SEED))
    assert trainer.evaluate(rows)["eval_loss"] == 5
    assert task.state_of(trainer.model) == weights_of_the_seed()


def a_model_built_in_configure_model():
    class Module(runs.Module):
        def configure_model(self):
            self.model = self.model or task.deferred()

    module = Module(None, "one", False)
    trainer = runs.lightning_trainer(callbacks=[Materialize(seed=1)], precision="bf16-true")
    trainer.fit(module, range(2))
    assert {weight.dtype for weight in module.parameters()} == {torch.bfloat16}
    assert "configure_model" not in vars(module)
    trained = task.state_of(module)
    trainer.fit(module, range(2))  # It has finished its epoch, and must not start afresh.
    assert task.state_of(module) == trained != module.start


def lightning_resumes_a_deferred_module():
    first, second = (runs.Module(task.deferred(), "one", False) for _ in range(2))
    trainer = runs.lightning_trainer(callbacks=[Materialize(seed=1)])
    trainer.fit(first, range(3))
    trainer.save_checkpoint("lightning.ckpt")
    trainer = runs.lightning_trainer(callbacks=[Materialize(seed=2)])
    trainer.fit(second, range(3), ckpt_path="lightning.ckpt")
    assert task.state_of(second) == task.state_of(first)

    third = runs.Module(task.deferred(), "one", False)
    optimizer = task.optimizer_of(third)
    state = {"state_dict": third, "optimizer_states": [optimizer], "global_step": 0}
    hyperinit.load(state, "lightning.ckpt", unexpected="ignore")
    assert (task.state_of(third), state["global_step"]) == (task.state_of(first), 3)
    torch.testing.assert_close(
        optimizer.state_dict()["state"], first.trainer.optimizers[0].state_dict()["state"]
    )


def lightnings_fsdp1_is_refused():
    fabric = Fabric(accelerator="cpu")
    with (
        mock.patch.object(Fabric, "strategy", FSDPStrategy()),  # Fabric takes it only on a GPU.
        pytest.raises(ValueError, match=r"FSDPStrategy flattens.*ModelParallelStrategy"),
    ):
        fabric.setup(task.deferred())


@fresh_accelerate()
def accelerates_fsdp1_is_refused():
    plugin = FullyShardedDataParallelPlugin(fsdp_version=1)
    with pytest.raises(ValueError, match=r"FSDP1 flattens.*fsdp_version=2"):
        Accelerator(cpu=True, fsdp_plugin=plugin).prepare(task.deferred())


@fresh_accelerate()
def an_accelerate_that_mixes_up_parameters_is_noticed():
    accelerator = Accelerator(cpu=True, fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2))
    model = task.deferred()
    with (
        mock.patch("accelerate.accelerator._get_parameter_id", torch.Tensor.data_ptr),
        pytest.raises(RuntimeError, match="mixed up the optimizer's"),
    ):
        accelerator.prepare(model, task.optimizer_of(model))


@fresh_accelerate()
def accelerate_upcasts_a_bfloat16_model():
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2)
    accelerator = Accelerator(cpu=True, mixed_precision="bf16", fsdp_plugin=plugin, seed=task.SEED)
    model = accelerator.prepare(task.deferred().bfloat16())
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    expected = hyperinit.materialize(task.deferred().bfloat16().float(), seed=task.SEED)
    assert task.state_of(model)["weights"] == task.state_of(expected)["weights"]


def embedding_through(kind, **options):
    with hyperinit.init_empty_weights():
        table = nn.Embedding(500, 100)
        nn.init.normal_(table.weight, std=0.02)
    strategy = ModelParallelStrategy(
        lambda model, mesh: fully_shard(model, mesh=mesh["data_parallel"]), 2, 1
    )
    fabric = kind(accelerator="cpu", devices=2, strategy=strategy, **options)
    fabric.launch()
    return fabric.setup(table)


def fabric_keeps_an_embeddings_recipe():
    weight = embedding_through(Fabric, precision="bf16-true").weight.full_tensor()
    assert (weight.dtype, weight.std().item()) == (torch.bfloat16, pytest.approx(0.02, rel=0.02))


def lightnings_own_fabric_draws_a_warning():
    table = embedding_through(lightning.Fabric)
    with pytest.warns(hyperinit.HyperinitWarning, match="recipe"):
        hyperinit.materialize(table, seed=0)


def fabrics_wrapper_changes_no_name():
    fabric = lightning.Fabric(accelerator="cpu")
    wrapped = fabric.setup(task.deferred(), move_to_device=False)
    assert task.state_of(hyperinit.materialize(wrapped, seed=task.SEED)) == weights_of_the_seed()
    weights = hyperinit.materialize(task.deferred(), seed=0).state_dict()
    assert sorted(hyperinit.load(wrapped, weights).loaded) == sorted(weights)


def pytorchs_own_loader_points_to_ours():
    model = task.fsdp(task.deferred())
    dcp.save(hyperinit.materialize(model, seed=0).state_dict(), checkpoint_id="weights")
    model = task.fsdp(task.deferred())

    def resume():
        dcp.load(model.state_dict(), checkpoint_id="weights")
        hyperinit.materialize(model, seed=0)

    with pytest.raises(
        (hyperinit.HyperinitError, dcp.CheckpointException), match=r"hyperinit\.load"
    ):
        resume()

"""Ten steps under each trainer. A run returns its first weights and its losses."""

import lightning
import torch
from accelerate import FullyShardedDataParallelPlugin, ParallelismConfig
from lightning.fabric.strategies import ModelParallelStrategy
from lightning.pytorch.strategies import ModelParallelStrategy as TrainerModelParallelStrategy
from torch.distributed.fsdp import MixedPrecisionPolicy
from transformers import TrainerCallback, TrainingArguments
from transformers.distributed import DistributedConfig

import hyperinit
from hyperinit.trainers.accelerate import Accelerator
from hyperinit.trainers.lightning import Fabric, Materialize
from hyperinit.trainers.transformers import Trainer
from tests.trainers import task
from tests.trainers.cpu_fsdp import fresh_accelerate


def split_by_transformers(pretrained):
    return task.deferred(pretrained, distributed_config=DistributedConfig(tp_size=2))


@fresh_accelerate()
def accelerate(layout, pretrained=None, mixed=False, seed=task.SEED):
    options = {}
    if layout == "fsdp":
        # As `accelerate config` sets it up: with the option that has rank 0 load for all.
        options["fsdp_plugin"] = FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            cpu_ram_efficient_loading=True,
        )
    elif layout == "tp":
        options["parallelism_config"] = ParallelismConfig(tp_size=2)
    precision = "bf16" if mixed else "no"
    accelerator = Accelerator(cpu=True, mixed_precision=precision, seed=seed, **options)
    model = split_by_transformers(pretrained) if layout == "tp" else task.deferred(pretrained)
    model, optimizer = accelerator.prepare(model, task.optimizer_of(model))
    hyperinit.verify(model)
    start, scheduler = task.state_of(model), task.scheduler_of(optimizer)
    losses = task.train(
        model, optimizer, scheduler, backward=accelerator.backward, whole=layout == "tp"
    )
    return {**start, "losses": losses}


class FirstWeights(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **others):
        hyperinit.verify(model)
        self.found = task.state_of(model)


@fresh_accelerate()
def transformers(layout, pretrained=None, mixed=False, folder="out", resume=None, **options):
    sharding = {"state_dict_type": "SHARDED_STATE_DICT", "cpu_ram_efficient_loading": True}
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        seed=task.SEED,
        bf16=mixed,
        max_steps=task.STEPS,
        per_device_train_batch_size=task.BATCH // (1 if layout == "tp" else task.world_size()),
        train_sampling_strategy="sequential",
        learning_rate=task.RATE,
        optim="adamw_torch",
        max_grad_norm=0.0,
        logging_steps=1,
        disable_tqdm=True,
        **({"fsdp": True, "fsdp_config": sharding} if layout == "fsdp" else {}),
        **{"save_strategy": "no", **options},
    )
    if layout == "model_init":
        model = {"model_init": lambda: task.deferred(pretrained)}
    else:
        model = {"model": (split_by_transformers if layout == "tp" else task.deferred)(pretrained)}
    data, first = [{"input_ids": row, "labels": row} for row in task.TOKENS], FirstWeights()
    trainer = Trainer(args=arguments, train_dataset=data, callbacks=[first], **model)
    trainer.train(resume)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return {**first.found, "losses": losses}


def parallelize(model, mesh, layout, mixed):
    if layout == "tp":
        return task.tensor_parallel(model, mesh["tensor_parallel"])
    policy = MixedPrecisionPolicy(torch.bfloat16 if mixed else None)
    return task.fsdp(model, mesh["data_parallel"], mp_policy=policy)


def lightning_options(layout, mixed, model_parallel):
    size = task.world_size()
    sizes = {"data_parallel_size": size, "tensor_parallel_size": 1}
    if layout == "tp":
        sizes = {"data_parallel_size": 1, "tensor_parallel_size": size}
    return {
        "accelerator": "cpu",
        "devices": size,
        "strategy": {"one": "auto", "ddp": "ddp"}.get(layout) or model_parallel(**sizes),
        "precision": "bf16-mixed" if mixed else "32-true",
    }


def fabric(layout, pretrained=None, mixed=False):
    def strategy(**sizes):
        return ModelParallelStrategy(lambda *both: parallelize(*both, layout, mixed), **sizes)

    fabric = Fabric(seed=task.SEED, **lightning_options(layout, mixed, strategy))
    fabric.launch()
    model = fabric.setup(task.deferred(pretrained))
    hyperinit.verify(model)
    optimizer = task.optimizer_of(model)
    start, scheduler = task.state_of(model), task.scheduler_of(optimizer)
    optimizer = fabric.setup_optimizers(optimizer)
    losses = task.train(model, optimizer, scheduler, backward=fabric.backward, whole=layout == "tp")
    return {**start, "losses": losses}


class Module(lightning.LightningModule):
    def __init__(self, model, layout, mixed):
        super().__init__()
        self.model, self.layout, self.mixed, self.losses = model, layout, mixed, []

    def on_train_start(self):
        hyperinit.verify(self)
        self.start = task.state_of(self.model)

    def training_step(self, step):
        tokens = task.batch(step, whole=self.layout == "tp")
        loss = self.model(tokens, labels=tokens).loss
        self.losses.append(task.mean(loss))
        return loss

    def configure_optimizers(self):
        optimizer = task.optimizer_of(self)
        return [optimizer], [{"scheduler": task.scheduler_of(optimizer), "interval": "step"}]


class ShardedModule(Module):
    def configure_model(self):
        parallelize(self.model, self.device_mesh, self.layout, self.mixed)


def lightning_trainer(**options):
    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    return lightning.Trainer(max_epochs=1, **dict.fromkeys(quiet, False), **options)


def lightning_fit(layout, pretrained=None, mixed=False):
    kind = Module if layout in ("one", "ddp") else ShardedModule
    module = kind(task.deferred(pretrained), layout, mixed)
    options = lightning_options(layout, mixed, TrainerModelParallelStrategy)
    trainer = lightning_trainer(callbacks=[Materialize(seed=task.SEED)], **options)
    trainer.fit(module, range(task.STEPS))
    return {**module.start, "losses": module.losses}


TRAINERS = {
    "accelerate": accelerate,
    "transformers": transformers,
    "fabric": fabric,
    "lightning": lightning_fit,
}

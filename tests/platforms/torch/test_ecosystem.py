"""Wrappers do not change weights, and other libraries work on what we deferred."""

import hashlib

import accelerate
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import LlamaForCausalLM

from hyperinit import init_empty_weights, materialize
from tests.platforms.torch.llama_ranks import TOKENS, llama


@pytest.fixture(scope="module")
def reference():
    return materialize(llama(), seed=0)


def test_a_llama_has_the_released_bits_on_every_version(reference):
    weights = b"".join(each.detach().numpy().tobytes() for each in reference.parameters())
    assert hashlib.sha256(weights).hexdigest()[:32] == "290e6ae01b8b1a8430e9c507ac0f1dac"


def with_layers_wrapped(wrap):
    def build():
        model = llama()
        model.model.layers = torch.nn.ModuleList(map(wrap, model.model.layers))
        return model

    return build


def with_lora():
    with init_empty_weights(backend="torch"):
        return get_peft_model(
            llama(), LoraConfig(target_modules=["q_proj"], modules_to_save=["norm"])
        )


@pytest.mark.parametrize(
    "build",
    [
        lambda: torch.compile(llama(), backend="eager"),
        lambda: torch.nn.DataParallel(llama()),
        with_layers_wrapped(checkpoint_wrapper),
        with_lora,
    ],
    ids=["compile", "DataParallel", "checkpointing", "LoRA"],
)
def test_wrappers_leave_the_weights_as_they_are(reference, build):
    model = materialize(build(), seed=0)
    ours = [p for name, p in model.named_parameters() if "default" not in name]
    torch.testing.assert_close(ours, list(reference.parameters()), rtol=0, atol=0)


def test_accelerate_and_transformers_load_as_usual(reference, tmp_path):
    reference.save_pretrained(tmp_path)
    dispatched = accelerate.load_checkpoint_and_dispatch(llama(), str(tmp_path), {"": "cpu"})
    for model in (dispatched, LlamaForCausalLM.from_pretrained(tmp_path)):
        assert torch.equal(materialize(model)(TOKENS).logits, reference(TOKENS).logits)

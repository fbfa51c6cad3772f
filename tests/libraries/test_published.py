"""Published models whose files are not their state, against transformers' own loader."""

import copy

import pytest
import torch
import transformers

import hyperinit
from tests.libraries.small_models import TOKENS, assert_same, deferred

pytestmark = [pytest.mark.backend("torch"), pytest.mark.published]

IMAGE = {"pixel_values": torch.linspace(-1, 1, 3 * 224 * 224).reshape(1, 3, 224, 224)}
MODELS = {
    "google/vit-base-patch16-224": ("ViTForImageClassification", IMAGE),
    "facebook/dinov2-small": ("Dinov2Model", IMAGE),
    "facebook/detr-resnet-50": ("DetrForObjectDetection", IMAGE),
    "facebook/wav2vec2-base-960h": ("Wav2Vec2ForCTC", {"input_values": torch.ones(1, 4000)}),
    "google/flan-t5-small": (
        "T5ForConditionalGeneration",
        {"input_ids": TOKENS, "decoder_input_ids": TOKENS},
    ),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("LlamaForCausalLM", {"input_ids": TOKENS}),
}
# The files lack it, so the library leaves it to chance.
UNSAVED = "masked_spec_embed"


@pytest.mark.parametrize("name", MODELS)
def test_by_load_and_in_a_block(name):
    if "detr" in name:
        from zoo.transformers_models import allow_timm

        allow_timm()
    kind, inputs = getattr(transformers, MODELS[name][0]), MODELS[name][1]
    expected, findings = kind.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    expected = copy.deepcopy(expected)  # Mapped weights may be unaligned, which changes rounding.

    loaded = deferred(lambda: kind(kind.config_class.from_pretrained(name))).eval()
    policies = {"missing": {f"*.{UNSAVED}": "init"}, "unexpected": "ignore"}
    report = hyperinit.load(loaded, f"hf://{name}", seed=0, **policies)
    assert len(report.unexpected) == len(findings["unexpected_keys"])
    in_block = deferred(lambda: kind.from_pretrained(name, dtype=torch.float32))
    for model in (loaded, hyperinit.materialize(in_block, seed=0)):
        if hasattr(model.base_model, UNSAVED):
            setattr(model.base_model, UNSAVED, getattr(expected.base_model, UNSAVED))
        assert_same(model, expected)
        with torch.no_grad():
            assert torch.equal(model(**inputs)[0], expected(**inputs)[0])

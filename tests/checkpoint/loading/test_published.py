"""Published weights, against transformers' own loader."""

import subprocess
import sys
from pathlib import Path

import pytest

import hyperinit

pytestmark = [pytest.mark.backend("torch"), pytest.mark.published]

EXAMPLE = Path(__file__).parents[3] / "examples" / "load_sharded.py"


def download(name):
    from huggingface_hub import snapshot_download

    return snapshot_download(name, allow_patterns=["model.safetensors", "config.json"])


def deferred(architecture, folder, **options):
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    with hyperinit.init_empty_weights(**options):
        return getattr(transformers, architecture)(config).eval()


def assert_as_from_pretrained(model, folder):
    import torch

    expected = type(model).from_pretrained(folder, dtype=model.dtype)
    exactly = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), **exactly)
    torch.testing.assert_close(
        dict(model.named_buffers()), dict(expected.named_buffers()), **exactly
    )
    tokens = torch.tensor([[5, 310, 42, 1999]])
    inputs = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        assert torch.equal(model(tokens, **inputs)[0], expected(tokens, **inputs)[0])
    return expected


BERT_HEADS = {
    f"{layer}.{leaf}"
    for layer in ("bert.pooler.dense", "cls.seq_relationship")
    for leaf in ("weight", "bias")
}


@pytest.mark.parametrize(
    ("name", "architecture", "dtype", "unexpected"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "LlamaForCausalLM", "bfloat16", set()),
        ("openai-community/gpt2", "GPT2LMHeadModel", None, set()),
        ("google-t5/t5-small", "T5ForConditionalGeneration", None, set()),
        ("google-bert/bert-base-uncased", "BertForMaskedLM", None, BERT_HEADS),
    ],
)
def test_weights_and_logits_equal_from_pretrained(name, architecture, dtype, unexpected):
    folder = download(name)
    model = deferred(architecture, folder, include_buffers=dtype is not None)
    report = hyperinit.load(model, folder, dtype=dtype, unexpected="ignore")
    assert set(report.loaded) == set(model.state_dict())
    assert set(report.unexpected) == unexpected
    expected = assert_as_from_pretrained(model, folder)
    assert len(list(model.parameters())) == len(list(expected.parameters()))
    assert report.bytes_read == sum(each.nbytes for each in model.parameters())


def test_a_body_loads_mapped_from_the_file_of_a_model_with_heads():
    folder = download("google-bert/bert-base-uncased")
    model = deferred("BertModel", folder)
    report = hyperinit.load(model, folder, unexpected="ignore", mmap=True)
    assert {name.partition(".")[0] for name in report.unexpected} == {"cls"}
    assert_as_from_pretrained(model, folder)


def test_smollm2_generates_the_same_text_under_fsdp2_and_tensor_parallelism():
    lines = subprocess.check_output([sys.executable, EXAMPLE], text=True, timeout=900).splitlines()
    expected = lines[0].removeprefix("from_pretrained: ")
    assert "Paris" in expected
    assert [line.partition(" (rank")[0] for line in lines[1:]] == [
        f"fsdp: {expected}",
        f"tensor_parallel: {expected}",
    ]

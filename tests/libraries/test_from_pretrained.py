"""transformers' ``from_pretrained`` in a block, against the same call outside one."""

import copy
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, modeling_utils

import hyperinit
from hyperinit.checkpoint.io.ranges import FileRange
from hyperinit.core.errors import CheckpointError, MismatchError
from hyperinit.libraries.transformers.from_pretrained import wrappers
from tests.libraries.small_models import (
    TOKENS,
    assert_same,
    deferred,
    llama,
    mixtral,
    saved,
    since_version_5,
    t5,
)
from zoo.pretrained.compare import one_of_several_ranks

pytestmark = pytest.mark.backend("torch")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    model = mixtral(tie_word_embeddings=True)
    model.generation_config.max_length = 17
    saved(model, folder, max_shard_size="300KB")
    return folder


def without_reading(build):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(FileRange, "fill", lambda *_: pytest.fail("Values were read."))
        patch.setattr(modeling_utils, "safe_open", lambda *_, **__: pytest.fail("It was opened."))
        model = deferred(build)
    assert all(parameter.is_meta for parameter in model.parameters())
    return model


def assert_as_outside(build):
    model, expected = hyperinit.materialize(without_reading(build)), build()
    assert_same(model, expected)
    assert [name for name, _ in model.named_parameters()] == list(dict(expected.named_parameters()))
    return model


def test_this_release_has_every_function_that_is_wrapped():
    assert [name for owner, name, _ in wrappers() if not hasattr(owner, name)] == []


def test_nothing_stays_patched(folder):
    def functions():
        return [vars(owner).get(name) for owner, name, _ in wrappers()], list(sys.meta_path)

    before = functions()
    assert deferred(functions) != before
    assert functions() == before


@pytest.mark.parametrize("dtype", ["auto", "bfloat16"])
def test_all_is_as_the_library_makes_it(folder, dtype):
    model = assert_as_outside(lambda: AutoModelForCausalLM.from_pretrained(folder, dtype=dtype))
    assert not model.training
    assert model.generation_config.max_length == 17


def test_from_a_constructor_with_the_rotary_table(folder):
    class Policy(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = AutoModelForCausalLM.from_pretrained(folder)

    table = assert_as_outside(Policy).backbone.model.rotary_emb.inv_freq
    assert table.tolist() == pytest.approx([1e6 ** (-n / 4) for n in range(4)])


def test_modes_change_while_it_is_deferred_and_it_pickles_afterwards(folder, tmp_path):
    model = deferred(lambda: AutoModelForCausalLM.from_pretrained(folder))
    copy.deepcopy(model.train()).eval()
    torch.save(hyperinit.materialize(model).eval(), tmp_path / "whole.pt")
    assert b"hyperinit" not in (tmp_path / "whole.pt").read_bytes()


def test_a_new_head_follows_the_seed_and_the_models_initialiser(folder):
    def head(seed):
        build = AutoModelForSequenceClassification.from_pretrained
        model = without_reading(lambda: build(folder, num_labels=200))
        return hyperinit.materialize(model, seed=seed).score.weight

    assert torch.equal(head(0), head(0))
    assert not torch.equal(head(0), head(1))
    assert head(0).std().item() == pytest.approx(0.02, rel=0.05)


def test_the_librarys_report_and_its_refusal_of_other_shapes(tmp_path):
    saved(llama(), tmp_path)

    def findings():
        options = {"vocab_size": 80, "ignore_mismatched_sizes": True, "output_loading_info": True}
        return AutoModelForSequenceClassification.from_pretrained(tmp_path, **options)[1]

    assert deferred(findings) == findings()
    assert all(findings()[f"{kind}_keys"] for kind in ("missing", "unexpected", "mismatched"))
    with pytest.raises((RuntimeError, MismatchError), match=r"mismatch|shape"):
        deferred(lambda: AutoModelForCausalLM.from_pretrained(tmp_path, vocab_size=80))


def test_what_the_library_keeps_in_float32(tmp_path):
    saved(kind := t5(), tmp_path)
    model = assert_as_outside(lambda: type(kind).from_pretrained(tmp_path, dtype=torch.float16))
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16, torch.float32}


def test_a_variant_in_a_subfolder_and_a_dtype_that_only_the_files_tell(tmp_path):
    saved(llama(), tmp_path / "text")
    llama().bfloat16().save_pretrained(tmp_path / "text", variant="small")
    config = json.loads((tmp_path / "text/config.json").read_text())
    (tmp_path / "text/config.json").write_text(json.dumps(config | {"dtype": None}))
    options = {"subfolder": "text", "variant": "small", "dtype": "auto"}
    model = assert_as_outside(lambda: AutoModelForCausalLM.from_pretrained(tmp_path, **options))
    assert model.dtype == torch.bfloat16


def test_a_pickled_checkpoint_with_both_names_of_a_tie(tmp_path):
    model = llama(tie_word_embeddings=True)
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_as_outside(lambda: AutoModelForCausalLM.from_pretrained(tmp_path))


@since_version_5
@pytest.mark.parametrize("change", [0, 1])
def test_a_tie_that_is_stored_twice(tmp_path, change):
    saved(llama(tie_word_embeddings=True), tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] + change
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    model = hyperinit.materialize(deferred(lambda: AutoModelForCausalLM.from_pretrained(tmp_path)))
    assert_same(model, AutoModelForCausalLM.from_pretrained(tmp_path))
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (change == 0)


def test_a_grown_vocabulary_keeps_the_stored_rows(folder):
    with hyperinit.init_empty_weights():
        model = AutoModelForCausalLM.from_pretrained(folder)
        model.resize_token_embeddings(70, mean_resizing=False)
    expected = AutoModelForCausalLM.from_pretrained(folder).lm_head.weight
    assert torch.equal(hyperinit.materialize(model, seed=0).lm_head.weight[:64], expected)


@since_version_5
def test_its_own_sharding(folder):
    distributed = pytest.importorskip("transformers.distributed")
    if "fsdp_size" not in distributed.DistributedConfig.__dataclass_fields__:
        pytest.skip("This release does not shard by itself.")
    expected = AutoModelForCausalLM.from_pretrained(folder)
    with one_of_several_ranks(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCAL_RANK", "1")
        options = {"distributed_config": distributed.DistributedConfig(fsdp_size=4)}
        model = without_reading(lambda: AutoModelForCausalLM.from_pretrained(folder, **options))
        assert hyperinit.materialize(model).lm_head.weight.to_local().shape == (16, 32)
        assert_same(model, expected)

        def classifier(**more):
            build = AutoModelForSequenceClassification.from_pretrained
            return hyperinit.materialize(deferred(lambda: build(folder, **more)), seed=0)

        assert_same(classifier(**options), classifier())


@since_version_5
def test_unexpected_keys_are_reported_under_their_new_names(tmp_path):
    saved(mixtral(num_local_experts=2, num_hidden_layers=2), tmp_path)

    def report():
        options = {"num_hidden_layers": 1, "output_loading_info": True}
        return AutoModelForCausalLM.from_pretrained(tmp_path, **options)[1]

    assert deferred(report) == report()


def test_every_rank_gets_the_files_under_accelerates_settings(folder, monkeypatch):
    expected = AutoModelForCausalLM.from_pretrained(folder)
    for name in ("ACCELERATE_USE_FSDP", "FSDP_CPU_RAM_EFFICIENT_LOADING", "LOCAL_RANK"):
        monkeypatch.setenv(name, "1")
    with one_of_several_ranks():
        model = without_reading(lambda: AutoModelForCausalLM.from_pretrained(folder))
    assert_same(hyperinit.materialize(model), expected)


def test_a_device_map_loads_now(folder):
    with pytest.warns(hyperinit.HyperinitWarning, match="device_map="):
        model = deferred(lambda: AutoModelForCausalLM.from_pretrained(folder, device_map="cpu"))
    assert_same(model, AutoModelForCausalLM.from_pretrained(folder))


def test_an_inner_block_for_the_cpu_and_other_threads_load_now(folder):
    def build():
        return AutoModelForCausalLM.from_pretrained(folder)

    with ThreadPoolExecutor(1) as pool, hyperinit.init_empty_weights():
        elsewhere = pool.submit(build).result()
        with hyperinit.init_on_device("cpu"):
            inner = build()
    assert_same(elsewhere, build())
    assert_same(inner, build())


@since_version_5
def test_float8_files_that_the_library_would_dequantise(tmp_path):
    saved(llama(), tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for key in [key for key in tensors if key.endswith("proj.weight")]:
        tensors[f"{key}_scale_inv"] = torch.rand([size // 16 for size in tensors[key].shape])
        tensors[key] = (tensors[key] * 100).to(torch.float8_e4m3fn)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
    assert_as_outside(lambda: AutoModelForCausalLM.from_pretrained(tmp_path, **options))


def test_a_file_that_has_changed_since_is_an_error(tmp_path):
    saved(llama(), tmp_path / "first")
    saved(llama(), tmp_path / "second")
    model = deferred(lambda: AutoModelForCausalLM.from_pretrained(tmp_path / "first"))
    shutil.move(tmp_path / "second/model.safetensors", tmp_path / "first/model.safetensors")
    with pytest.raises(CheckpointError, match="changed"):
        hyperinit.materialize(model)


FROM_THE_HUB = """
import warnings, torch, hyperinit
warnings.simplefilter("error", hyperinit.HyperinitWarning)
with hyperinit.init_empty_weights():
    from transformers import AutoModelForCausalLM
    models = [AutoModelForCausalLM.from_pretrained("org/name", subfolder=s) for s in ("", "one")]
input("deferred\\n")
tokens = torch.arange(8)[None]
print(*(hyperinit.materialize(model)(tokens, labels=tokens).loss.item() for model in models))
"""


def test_no_weights_are_downloaded_and_transformers_may_be_imported_in_the_block(server, tmp_path):
    sizes = {"hidden_size": 256, "vocab_size": 4096}
    models = [
        saved(llama(**sizes), server.folder, max_shard_size="3MB"),
        saved(llama(**sizes), server.folder / "one"),
    ]
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", FROM_THE_HUB], env=env, **pipes) as process:
        assert process.stdout.readline() == "deferred\n"
        sent = server.bytes_sent
        losses = process.communicate("\n")[0].split()
    assert sent < 0.1 * sum(parameter.nbytes for parameter in models[0].parameters())
    expected = [model(TOKENS, labels=TOKENS).loss.item() for model in models]
    assert list(map(float, losses)) == pytest.approx(expected)

"""The real trainers on real processes. rank_script.py does the runs, and these tests judge them."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.ranks import results, run_ranks
from tests.trainers.cases import EDGES, RUNS

pytestmark = pytest.mark.backend("torch")
HALFWAY = 5


def close_to(losses):
    """Ranks add their gradients in another order. Without the moments, losses are off by 1e-2."""
    return pytest.approx(losses, abs=2e-5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("trainers")


@pytest.fixture(scope="module")
def outcome(folder):
    """A check's result on each rank. Later groups resume from what the earlier ones saved."""
    outputs = {}

    def launched(size):
        # With a port given, Lightning opens no socket to find one. The ranks meet through a file.
        group = {"LOCAL_WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
        return run_ranks(
            Path(__file__).with_name("rank_script.py"),
            size,
            folder,
            env_of=lambda rank: {"LOCAL_RANK": str(rank), **group} if size > 1 else {},
        )

    def outcome(size, name):
        for each in range(1, size + 1):
            if each not in outputs:
                outputs[each] = None  # If it fails, the next test must not start it again.
                outputs[each] = launched(each)
        return results(outputs[size], name)

    return outcome


@pytest.fixture(scope="module")
def plain(outcome):
    return outcome(1, "plain")[0]


@pytest.mark.parametrize("run", RUNS, ids=str)
def test_a_trainer_follows_the_plain_loop_of_one_process(outcome, plain, run):
    new = "in a LightningModule" if run.trainer == "lightning" else "new"
    expected = plain["pretrained" if run.pretrained else new]
    assert expected["losses"][-1] < expected["losses"][0] - 0.2
    for found in outcome(1 if run.is_alone else 2, str(run)):
        assert found["weights"] == expected["weights"]
        assert (found["share"] < 0.6) == (run.layout in ("fsdp", "tp"))
        assert found["losses"] == pytest.approx(expected["losses"], abs=0.02)
        assert (found["losses"] == close_to(expected["losses"])) != run.mixed


@pytest.mark.parametrize(("size", "name"), [(size, n) for size in EDGES for n in EDGES[size]])
def test_an_edge(outcome, size, name):
    assert outcome(size, name) == [None] * size


def test_without_a_seed_all_ranks_take_that_of_rank_0(outcome, plain):
    assert {each["weights"] for each in outcome(2, "unseeded")} == {plain["unseeded"]["weights"]}


def test_recipes_survive_to_empty(outcome, plain):
    for found in outcome(2, "to_empty"):
        assert found["weights"] == plain["new"]["weights"]
        assert found["losses"] == close_to(plain["new"]["losses"])


def test_verify_notices_a_seed_for_each_rank(outcome):
    first, second = outcome(2, "hsdp")
    assert first == second
    assert "Replicas differ on ranks 0, 1: 'model.embed_tokens.weight'" in first
    assert "norm" not in first


def assert_continues(found, outcome, plain):
    assert found["losses"] == close_to(plain["new"]["losses"][HALFWAY:])
    assert found["average"] == close_to(outcome(1, "whole")[0]["average"])


@pytest.mark.parametrize("how", ["objects", "dictionaries", "whole file"])
def test_three_ranks_resume_as_if_the_run_had_never_stopped(outcome, plain, how):
    for found in [*outcome(2, "save"), *outcome(3, how)]:
        assert_continues(found, outcome, plain)


def test_one_process_resumes_from_two_ranks(outcome, plain, folder):
    from tests.trainers import loops

    outcome(2, "save")
    found = loops.resume(folder / "dcp", shard=lambda model: model)
    assert_continues(found, outcome, plain)
    assert all(each["bytes_read"] < 0.5 * found["bytes_read"] for each in outcome(3, "objects"))


def test_a_checkpoint_that_does_not_fit_changes_nothing(outcome):
    assert outcome(3, "misfit") == [None] * 3


def test_transformers_resumes_its_own_checkpoint_on_three_ranks(outcome, plain):
    for found in outcome(3, "trainer resumes"):
        assert found["weights"] != plain["new"]["weights"]
        assert found["losses"] == close_to(plain["new"]["losses"])


def test_the_example_of_a_models_whole_life(outcome, folder):
    import torch
    from transformers import AutoModelForCausalLM

    unbroken = outcome(1, "example")[0]
    assert len(unbroken) == 10
    assert outcome(2, "example")[0] + outcome(3, "example")[0] == close_to(unbroken)

    convert = ["convert", "run/step-0010", "run/hub", "--dtype", "bfloat16"]
    subprocess.run([sys.executable, "-m", "hyperinit", *convert], cwd=folder, check=True)
    model, info = AutoModelForCausalLM.from_pretrained(folder / "run/hub", output_loading_info=True)
    assert not any(info.values())
    tokens = torch.arange(10, 26)[None]
    assert model(tokens, labels=tokens).loss < unbroken[-1] < unbroken[0] - 1

"""Two real processes, on the loopback interface."""

import numpy as np
import pytest

import hyperinit
from tests.platforms.mindspore import rank_script
from tests.platforms.mindspore.cluster import run_cluster
from tests.platforms.mindspore.models import assert_same, deferred, materialized, weights

SPLITS = {"up.weight": 0, "up.bias": 0, "down.weight": 1, "table.embedding_table": 0}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    run_cluster(rank_script.__file__, 2, folder := tmp_path_factory.mktemp("ranks"))
    return [dict(np.load(folder / f"rank{rank}.npz")) for rank in range(2)]


def joined(ranks, label, name):
    return np.concatenate([rank[f"{label} {name}"] for rank in ranks], SPLITS[name])


@pytest.mark.parametrize(
    ("label", "names"),
    [("start", SPLITS), ("planned", ["up.weight"]), ("sharded", ["up.weight", "down.weight"])],
    ids=["layout", "plan", "Cell.shard"],
)
def test_the_shards_join_into_the_weights_of_one_process(ranks, label, names):
    whole = materialized(deferred(rank_script.Network), seed=3)
    for name in names:
        assert_same(joined(ranks, label, name), whole[name])


def test_a_training_step_is_that_of_one_process(ranks):
    model = hyperinit.materialize(deferred(rank_script.Network), seed=3)
    rank_script.train(model)
    for name in ("up.weight", "up.bias", "down.weight"):
        assert (joined(ranks, "trained", name) != joined(ranks, "start", name)).all()
        np.testing.assert_allclose(joined(ranks, "trained", name), weights(model)[name], atol=1e-6)


def test_messages_of_any_length_reach_every_rank(ranks):
    for rank in ranks:
        assert list(map(bytes.fromhex, rank["gathered"])) == [b"", bytes(range(256))]


def test_every_rank_learns_that_replicas_differ(ranks):
    assert ranks[0]["verdict"] == ranks[1]["verdict"]
    assert "Replicas differ on ranks 0, 1: 'up.weight'" in str(ranks[0]["verdict"])


def test_every_process_listens_on_loopback_only(ranks):
    for rank in ranks:
        assert set(rank["own addresses"]) == set(rank["scheduler's addresses"]) == {"0100007F"}

"""Resuming on Paddle, in one process and on real ranks."""

from functools import partial

import pytest

import hyperinit
from tests.ranks import results

pytestmark = pytest.mark.backend("paddle")
paddle = pytest.importorskip("paddle")

from tests.platforms.paddle.launch import run_paddle_ranks  # noqa: E402
from tests.resuming import paddle_ranks  # noqa: E402
from tests.resuming.paddle_ranks import network, start, train  # noqa: E402


def trained(*args, **options):
    run = start(hyperinit.materialize(network(), seed=0), *args, **options)
    train(*run)
    return run


def save(state, path):
    paddle.save({key: each.state_dict() for key, each in state.items()}, str(path))
    return path


@pytest.mark.parametrize(
    "kind",
    [
        paddle.optimizer.AdamW,
        paddle.optimizer.Momentum,
        paddle.optimizer.SGD,
        partial(paddle.optimizer.RMSProp, centered=True),
    ],
)
def test_a_new_process_continues_bit_for_bit(tmp_path, kind):
    first, second = trained(kind), start(network(), kind)
    report = hyperinit.load(second[0], save(first[0], tmp_path / "all.pdparams"))
    assert report.missing == report.unexpected == []
    assert train(*second) == train(*first)


def test_from_the_usual_two_files_into_an_optimizer_that_has_run(tmp_path):
    state, scheduler = trained()
    files = {"model": tmp_path / "a.pdparams", "optimizer": tmp_path / "a.pdopt"}
    for key, path in files.items():
        paddle.save(state[key].state_dict(), str(path))
    expected = train(state, scheduler)
    for key, path in files.items():
        hyperinit.load(state[key], path)
    assert train(state, scheduler) == expected


def test_master_weights_are_loaded_or_follow_the_loaded_weights(tmp_path):
    def half(seed):
        model = hyperinit.materialize(network(), seed=seed, dtype="float16")
        return start(model, multi_precision=True)[0]

    def masters(state):
        return [
            each.tolist() for each in state["optimizer"].state_dict()["master_weights"].values()
        ]

    first, second, third = half(0), half(1), half(2)
    with paddle.utils.unique_name.guard():  # The CPU has no kernel for a step in half precision.
        block = paddle.base.default_main_program().global_block()
        first["optimizer"]._create_accumulators(block, first["model"].parameters())
    rounded, saved = masters(first), {key: each.state_dict() for key, each in first.items()}
    for master in saved["optimizer"]["master_weights"].values():
        master.set_value(master + 1e-6)
    hyperinit.load(second, save(first, tmp_path / "all.pdparams"))
    assert masters(second) == masters(first) != rounded

    del saved["optimizer"]["master_weights"]
    hyperinit.load(third, saved, missing={"*.master_weights.*": "skip"})
    assert masters(third) == rounded


def test_another_optimizer_is_refused_and_left_as_it_was(tmp_path):
    path = save(trained(paddle.optimizer.Momentum)[0], tmp_path / "all.pdparams")
    state, scheduler = start(hyperinit.materialize(network(), seed=1))
    with pytest.raises(ValueError, match=r"lacks 'optimizer\.linear_0\.w_0_moment1_0'"):
        hyperinit.load(state, path)
    assert list(state["optimizer"].state_dict()) == ["LR_Scheduler"]
    assert train(state, scheduler) == train(*start(hyperinit.materialize(network(), seed=1)))


def test_layers_that_paddle_has_numbered_otherwise_are_refused(tmp_path):
    path = save(trained()[0], tmp_path / "all.pdparams")
    with paddle.utils.unique_name.guard():
        _, *layers = [paddle.nn.Linear(*sizes) for sizes in ((1, 1), (4, 6), (6, 4))]
    state, _ = start(paddle.nn.Sequential(layers[0], paddle.nn.Tanh(), layers[1]))
    with pytest.raises(ValueError, match=r"no state for 'linear_2\.w_0'.*unique_name\.guard"):
        hyperinit.load(state, path)


def test_the_state_dict_of_a_deferred_model_is_refused(tmp_path):
    path = save(trained()[0], tmp_path / "all.pdparams")
    with pytest.raises(ValueError, match="put the model itself"):
        hyperinit.load({"model": network().state_dict()}, path)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("paddle")


@pytest.fixture(scope="module")
def outputs(folder):
    return {size: run_paddle_ranks(paddle_ranks.__file__, size, folder) for size in (2, 3)}


def test_two_ranks_save_and_three_or_one_resume(outputs, folder):
    unbroken = pytest.approx(train(*trained()), rel=1e-5)
    assert results(outputs[2], "run") == [unbroken] * 2
    assert results(outputs[3], "run") == [{"losses": unbroken, "moment": [4, 2]}] * 3
    assert paddle_ranks.resume(folder, shard=lambda model: model)["losses"] == unbroken


def test_verify_on_real_ranks(outputs):
    assert results(outputs[2], "verdict") == [None, None]
    [verdict] = set(results(outputs[3], "verdict"))
    assert "Replicas differ on ranks 0, 1, 2: '0.weight', '2.weight'." in verdict

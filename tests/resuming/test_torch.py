"""Resuming in one PyTorch process. tests/trainers has the runs on several ranks."""

import argparse
import warnings
from functools import partial

import pytest

import hyperinit

pytestmark = pytest.mark.backend("torch")
torch = pytest.importorskip("torch")
nn, optim, schedules = torch.nn, torch.optim, torch.optim.lr_scheduler

OPTIMIZERS = {
    "AdamW": partial(optim.AdamW, amsgrad=True),
    "fused Adam": partial(optim.Adam, fused=True),
    "SGD": partial(optim.SGD, momentum=0.9),
    "plain SGD": optim.SGD,
    "Adafactor": optim.Adafactor,
    "NAdam": optim.NAdam,
}
SCHEDULERS = {
    "MultiStepLR": lambda optimizer: schedules.MultiStepLR(optimizer, [2, 4]),
    "OneCycleLR": lambda optimizer: schedules.OneCycleLR(optimizer, 0.1, total_steps=10),
    "SequentialLR": lambda optimizer: schedules.SequentialLR(
        optimizer, [schedules.LinearLR(optimizer), schedules.ExponentialLR(optimizer, 0.5)], [2]
    ),
}


def network(width=4):
    with hyperinit.init_empty_weights():
        model = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Linear(width, 3))
        model.scale, model.unused = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.ones(2))
    return model


def start(make_optimizer=optim.AdamW, make_scheduler=SCHEDULERS["MultiStepLR"], model=None):
    model = model or network()
    optimizer = make_optimizer(model.parameters(), lr=0.1)
    return {"model": model, "optimizer": optimizer, "scheduler": make_scheduler(optimizer)}


def train(state, steps=3):
    inputs, losses = torch.arange(12.0).reshape(4, 3).sin(), []
    for _ in range(steps):
        loss = (state["model"](inputs) * state["model"].scale - inputs).square().mean()
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        state["scheduler"].step()
        losses.append(loss.item())
    return losses


def trained(*args):
    state = start(*args, model=hyperinit.materialize(network(), seed=0))
    train(state)
    return state


def save_whole(state, folder):
    torch.save({key: each.state_dict() for key, each in state.items()}, folder / "all.pt")
    return folder / "all.pt"


def save_by_name(state, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    named = get_optimizer_state_dict(state["model"], state["optimizer"])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        dcp.save({**state, "optimizer": named}, checkpoint_id=folder)
    return folder


def in_memory(state, folder):
    return torch.load(save_whole(state, folder), weights_only=False)


@pytest.mark.parametrize("save", [save_whole, save_by_name, in_memory])
@pytest.mark.parametrize(
    ("optimizer", "scheduler"),
    [
        *((name, "MultiStepLR") for name in OPTIMIZERS),
        ("AdamW", "OneCycleLR"),
        ("SGD", "SequentialLR"),
    ],
)
def test_a_new_process_continues_bit_for_bit(tmp_path, save, optimizer, scheduler):
    makers = OPTIMIZERS[optimizer], SCHEDULERS[scheduler]
    first, second = trained(*makers), start(*makers)
    report = hyperinit.load(second, save(first, tmp_path))
    assert report.missing == report.unexpected == []
    assert train(second) == train(first)


def test_state_that_a_constructor_made_from_deferred_weights_is_replaced(tmp_path):
    first, second = trained(optim.Adagrad), start(optim.Adagrad)
    with pytest.warns(hyperinit.HyperinitWarning, match="Adagrad made its state"):
        hyperinit.load(second, save_whole(first, tmp_path))
    assert train(second) == train(first)


def test_an_optimizer_that_has_run_is_written_in_place(tmp_path):
    state = trained()
    path, expected = save_whole(state, tmp_path), train(state)
    moment = state["optimizer"].state[state["model"].scale]["exp_avg"]
    hyperinit.load(state, path)
    assert state["optimizer"].state[state["model"].scale]["exp_avg"] is moment
    assert train(state) == expected


def test_an_optimizer_alone(tmp_path):
    first, second = trained(), start(model=hyperinit.materialize(network(), seed=0))
    torch.save(first["optimizer"].state_dict(), tmp_path / "optimizer.pt")
    hyperinit.load(second["optimizer"], tmp_path / "optimizer.pt")
    ours, theirs = second["optimizer"].state_dict(), first["optimizer"].state_dict()
    assert ours["param_groups"] == theirs["param_groups"]
    torch.testing.assert_close(ours["state"], theirs["state"], rtol=0, atol=0)


def test_parameters_are_found_by_name_in_any_order(tmp_path):
    first = trained()
    second = start(lambda weights, lr: optim.AdamW(list(weights)[::-1], lr))
    hyperinit.load(second, save_by_name(first, tmp_path))
    assert train(second) == train(first)


def test_so_are_those_of_an_optimizer_that_knows_their_names(tmp_path):
    models = hyperinit.materialize(network(), seed=0), network()
    first, second = (
        start(
            lambda _, lr, m=model, s=step: optim.AdamW([*m.named_parameters()][::s], lr),
            model=model,
        )
        for model, step in zip(models, (1, -1), strict=True)
    )
    train(first)
    hyperinit.load(second, save_whole(first, tmp_path))
    assert train(second) == train(first)
    assert second["optimizer"].param_groups[0]["param_names"][0] == "2.bias"


def two_groups(weights, lr):
    first, *rest = weights
    return optim.AdamW([{"params": [first]}, {"params": rest}], lr)


@pytest.mark.parametrize(
    ("make_optimizer", "message"),
    [
        (OPTIMIZERS["SGD"], r"lacks 'optimizer\.param_groups\.0\.momentum'"),
        (two_groups, "'optimizer' has 2 parameter groups"),
        (lambda weights, lr: optim.AdamW([*weights][1:], lr), "has 7 parameters in group 0"),
        (lambda weights, lr: optim.AdamW([*weights][::-1], lr), r"exp_avg' has shape \(3,\)"),
    ],
)
def test_another_optimizer_is_refused_before_anything_is_written(tmp_path, make_optimizer, message):
    state = start(make_optimizer)
    with pytest.raises(ValueError, match=message):
        hyperinit.load(state, save_whole(trained(), tmp_path))
    assert state["model"].scale.is_meta
    assert (state["optimizer"].state, state["scheduler"].last_epoch) == ({}, 0)


def test_the_moments_of_a_smaller_model_are_refused_or_overlap(tmp_path):
    first, second = trained(), start(model=hyperinit.materialize(network(6), seed=0))
    path, alone = save_whole(first, tmp_path), {"optimizer": second["optimizer"]}
    with pytest.raises(ValueError, match=r"exp_avg' has shape \(6, 3\)"):
        hyperinit.load(alone, path, unexpected="ignore")
    hyperinit.load(second, path, mismatched="overlap")
    old, new = (s["optimizer"].state[s["model"][0].weight]["exp_avg"] for s in (first, second))
    assert new.equal(torch.cat([old, torch.zeros(2, 3)]))


def test_the_dictionaries_of_objects_that_have_no_memory_yet_are_refused(tmp_path):
    path, state = save_whole(trained(), tmp_path), start()
    with pytest.raises(ValueError, match="put the optimizer itself"):
        hyperinit.load({**state, "optimizer": state["optimizer"].state_dict()}, path)
    with pytest.raises(ValueError, match="put the model itself"):
        hyperinit.load({**state, "model": state["model"].state_dict()}, path)


def test_an_average_a_scaler_and_the_generator(tmp_path):
    def extras(model, scale):
        average, scaler = optim.swa_utils.AveragedModel(model), torch.GradScaler("cpu", scale)
        return {"average": average, "scaler": scaler, "generator": torch.get_rng_state()}

    model = hyperinit.materialize(network(), seed=0)
    first = extras(model, 8.0)
    for _ in range(2):
        first["average"].update_parameters(model)
    saved = {**first, **{key: first[key].state_dict() for key in ("average", "scaler")}}
    torch.save(saved, tmp_path / "all.pt")
    torch.rand(1)
    second = extras(hyperinit.materialize(network(), seed=1), 2.0)
    hyperinit.load(second, tmp_path / "all.pt")
    torch.testing.assert_close(second["average"].state_dict(), saved["average"], rtol=0, atol=0)
    assert second["scaler"].get_scale() == 8
    assert second["generator"].equal(first["generator"])


@pytest.mark.parametrize("save", [save_whole, in_memory])
def test_a_models_extra_state(tmp_path, save):
    class Gained(nn.Linear):
        gain = 1.0

        def get_extra_state(self):
            return {"gain": self.gain}

        def set_extra_state(self, state):
            self.gain = state["gain"]

    first, second = ({key: Gained(2, 2) for key in ("model", "ema")} for _ in range(2))
    first["model"].gain, first["ema"].gain = 8.0, 4.0
    hyperinit.load(second, save(first, tmp_path))
    assert (second["model"].gain, second["ema"].gain) == (8, 4)


def test_an_object_in_the_file_is_never_built(tmp_path):
    torch.save({"args": argparse.Namespace(), "step": 3}, tmp_path / "all.pt")
    state = {"args": None, "step": 0}
    with pytest.raises(ValueError, match=r"'args' cannot be read.*Namespace"):
        hyperinit.load(state, tmp_path / "all.pt")
    hyperinit.load(state, tmp_path / "all.pt", mismatched={"args": "init"})
    assert state == {"args": None, "step": 3}

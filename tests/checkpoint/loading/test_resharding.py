"""Any N files onto any M ranks: real gloo ranks, and one process that plays each in turn."""

import json
import re
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hyperinit import HyperinitError, HyperinitWarning, Mesh, Replicate, Shard, ShardPlan, load
from tests.ranks import run_ranks

pytestmark = pytest.mark.backend("torch")


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """The folder in which four real ranks saved, and the outcomes of their checks."""
    import torch

    from tests.checkpoint.loading import torch_ranks

    folder = tmp_path_factory.mktemp("ranks")
    weights = torch_ranks.trained().state_dict()
    del weights["head.weight"]
    torch.save(weights, folder / "one_name.pt")
    outputs = run_ranks(torch_ranks.__file__, 4, folder)
    return folder, [json.loads(re.search("(?m)^OUTCOMES (.*)", each)[1]) for each in outputs]


def test_on_real_ranks(launch):
    from tests.checkpoint.loading.torch_ranks import CHECKS

    failures = [
        f"{check.__name__} on rank {rank}: {outcomes[check.__name__]}"
        for rank, outcomes in enumerate(launch[1])
        for check in CHECKS
        if outcomes[check.__name__] != "passed"
    ]
    assert not failures, "\n".join(failures)


def chunks(tensor, count, dim):
    """``torch.chunk``'s parts, with the empty ones that it leaves out."""
    parts = [part.clone() for part in tensor.chunk(count, dim)]
    return parts + [tensor.narrow(dim, 0, 0).clone()] * (count - len(parts))


def assert_every_rank_loads(build, folder, weights, data):
    from tests.checkpoint.loading.torch_models import assert_equal, deferred

    mesh = Mesh(a=data.draw(st.integers(1, 5)), b=data.draw(st.integers(1, 2)))
    dims = {
        name: data.draw(st.tuples(*[st.sampled_from([None, *range(values.ndim)])] * 2))
        for name, values in weights.items()
    }
    rules = {n: [Replicate() if d is None else Shard(d) for d in each] for n, each in dims.items()}
    for rank in range(mesh.size):
        model = deferred(build)
        load(model, folder, plan=ShardPlan(mesh, rules, rank), mmap=rank % 2 == 1)
        for name, expected in weights.items():
            for dim, count, part in zip(
                dims[name], mesh.shape, mesh.coordinates(rank), strict=True
            ):
                expected = expected if dim is None else chunks(expected, count, dim)[part]
            assert_equal(model.state_dict()[name], expected)


@settings(max_examples=15)
@given(st.sampled_from(["fsdp", "tensor_parallel", "both"]), st.data())
def test_a_distributed_checkpoint_loads_on_any_ranks(launch, saved, data):
    from tests.checkpoint.loading.torch_models import Language, trained

    weights = trained().state_dict()
    del weights["head.weight"]
    assert_every_rank_loads(Language, launch[0] / saved, weights, data)


def save_slices(folder, weights, count, data):
    import torch

    parts = {}
    for name, values in weights.items():
        dim = data.draw(st.sampled_from([None, *range(values.ndim)]))
        parts[name] = [values] * count if dim is None else chunks(values, count, dim)
    for number in range(count):
        shard = {name: each[number] for name, each in parts.items()}
        torch.save(shard, folder / f"consolidated.{number:02}.pth")


def save_dealt_out(folder, weights, count, data):
    from huggingface_hub import save_torch_state_dict

    size = sum(each.nbytes for each in weights.values()) // count
    safe = data.draw(st.booleans())
    save_torch_state_dict(weights, folder, max_shard_size=size, safe_serialization=safe)


@settings(max_examples=50)
@given(st.sampled_from([save_slices, save_dealt_out]), st.integers(1, 5), st.data())
def test_any_n_files_load_on_any_m_ranks(save, count, data):
    import torch

    shapes = data.draw(st.lists(st.lists(st.integers(1, 9), max_size=3), min_size=1, max_size=4))

    def build():
        return torch.nn.ParameterList(torch.randn(shape) for shape in shapes)

    torch.manual_seed(0)
    weights = build().state_dict()
    with tempfile.TemporaryDirectory() as folder:
        save(Path(folder), weights, count, data)
        assert_every_rank_loads(build, folder, weights, data)


def save_two(folder, name, parts, suffix="{:02}.pth"):
    import torch

    for number, part in enumerate(parts):
        torch.save({name: part.clone()}, folder / f"consolidated.{suffix.format(number)}")


def holding(name, *shape):
    from torch import nn

    from tests.checkpoint.loading.torch_models import deferred

    return deferred(lambda: nn.ModuleDict({name: nn.Linear(*shape[::-1], bias=False)}))


def test_a_model_as_small_as_one_slice_does_not_take_it_for_the_whole(tmp_path):
    import torch

    whole = torch.arange(24.0).reshape(6, 4)
    save_two(tmp_path, "wq.weight", whole.chunk(2))
    with pytest.raises(HyperinitError, match=r"\(3, 4\) in the model, and \(6, 4\)"):
        load(holding("wq", 3, 4), tmp_path)
    load(model := holding("wq", 8, 4), tmp_path, mismatched="overlap")
    assert torch.equal(model.wq.weight[:6], whole)


def test_slices_of_an_unknown_name_must_add_up_to_the_model(tmp_path):
    import torch

    save_two(tmp_path, "fc.weight", torch.arange(24.0).reshape(6, 4).chunk(2))
    with pytest.raises(HyperinitError, match=r"\[\(3, 4\), \(3, 4\)\].*\(8, 4\).*split="):
        load(holding("fc", 8, 4), tmp_path, mismatched="overlap")
    with pytest.warns(HyperinitWarning, match=r"different copies of 'fc\.weight'"):
        load(holding("fc", 3, 4), tmp_path)


def test_files_of_differences_are_added_and_never_set(tmp_path):
    import torch

    whole = torch.arange(24.0).reshape(6, 4)
    save_two(tmp_path, "llma.wo.weight", whole.chunk(2, 1), "{:02}-of-02.model-diff.pth")
    load(model := holding("wo", 6, 4), {"wo.weight": whole})
    with pytest.raises(HyperinitError, match="holds differences"):
        load(model, tmp_path)
    load(model, tmp_path, mode="add")
    assert torch.equal(model.wo.weight, 2 * whole)

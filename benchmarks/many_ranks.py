"""One rank's load from a ``torch.distributed.checkpoint`` that 256 ranks saved."""

import pickle

import torch
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

import hyperinit
from benchmarks.measure import clock, scratch
from hyperinit import Mesh, Shard, ShardPlan

RANKS, TENSORS, RANK = 256, 300, 100
# A layer's nine tensors, in a Llama's proportions. They are small, so that the metadata rules.
_LAYER = [(1024, 16), (256, 16), (256, 16), (1024, 16), (3584, 16), (3584, 16), (1024, 56)]
_LAYER += [(1024,), (1024,)]


def _model(tensors):
    layers = [_LAYER[: tensors - done] for done in range(0, tensors, len(_LAYER))]
    with hyperinit.init_empty_weights():
        return torch.nn.ModuleList(torch.nn.ParameterList(map(torch.empty, s)) for s in layers)


class _RanksRows(DefaultSavePlanner):
    """Gives each chunk the number of its rank as its values."""

    def resolve_data(self, item):
        chunk = item.tensor_data.chunk
        return torch.full(chunk.sizes, float(chunk.offsets[0] // chunk.sizes[0]))


def _item(name, shape, rank, ranks):
    rows = shape[0] // ranks
    corner = torch.Size([rank * rows, *(0 for _ in shape[1:])])
    chunk = ChunkStorageMetadata(corner, torch.Size([rows, *shape[1:]]))
    data = TensorWriteData(chunk, TensorProperties(), shape)
    return WriteItem(MetadataIndex(name, corner), WriteItemType.SHARD, tensor_data=data)


def _sent(value):
    """Ranks exchange pickles, which decides what the metadata's objects share."""
    return pickle.loads(pickle.dumps(value))


def _save(folder, tensors, ranks):
    """The steps of ``dcp.save``, for one rank after the other."""
    state, planner = _model(tensors).state_dict(), _RanksRows()
    writer = FileSystemWriter(folder, sync_files=False)
    writer.set_up_storage_writer(True)
    items = ([_item(n, t.shape, rank, ranks) for n, t in state.items()] for rank in range(ranks))
    paths = {name: (name,) for name in state}
    plans = [_sent(writer.prepare_local_plan(SavePlan(each))) for each in items]
    plans, metadata = create_default_global_save_plan(plans)
    metadata.planner_data = paths
    plans = map(_sent, writer.prepare_global_plan(plans))
    writer.finish(metadata, [_sent(writer.write_data(plan, planner).wait()) for plan in plans])


def save():
    _save(scratch() / "many ranks", TENSORS, RANKS)
    _save(scratch() / "two ranks", 1, 2)


def _load(folder, tensors):
    model = _model(tensors)
    hyperinit.load(model, folder, plan=ShardPlan(Mesh(dp=RANKS), {"*": Shard(0)}, rank=RANK))
    return model


def ours():
    _load(scratch() / "two ranks", 1)
    with clock():
        model = _load(scratch() / "many ranks", TENSORS)
    assert all((weight == RANK).all() for weight in model.parameters())


def read_metadata():
    FileSystemReader(scratch() / "two ranks").read_metadata()
    with clock():
        metadata = FileSystemReader(scratch() / "many ranks").read_metadata()
    assert len(metadata.storage_data) == RANKS * TENSORS

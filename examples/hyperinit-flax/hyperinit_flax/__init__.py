"""Registers the backend. Every user of hyperinit imports this, so it must not import Flax."""

from hyperinit.plugins import BackendRegistration, Convention, hookimpl

CONVENTIONS = {
    "linear.weight": Convention(("kernel",), transposed=True),
    "conv1d.weight": Convention(("kernel",), axes=(2, 1, 0)),
    "conv2d.weight": Convention(("kernel",), axes=(2, 3, 1, 0)),
    "conv3d.weight": Convention(("kernel",), axes=(2, 3, 4, 1, 0)),
    "embedding.weight": Convention(("embedding",)),
    **{f"{kind}_norm.weight": Convention(("scale",)) for kind in ("layer", "rms", "batch")},
    **{f"batch_norm.running_{part}": Convention((part,)) for part in ("mean", "var")},
    "batch_norm.num_batches_tracked": Convention(()),
}


def load():
    from hyperinit_flax.backend import FlaxBackend

    return FlaxBackend()


@hookimpl
def hyperinit_backends():
    known = {"name": "flax", "modules": ["flax"], "conventions": CONVENTIONS}
    return [BackendRegistration(**known, interface=1, load=load)]

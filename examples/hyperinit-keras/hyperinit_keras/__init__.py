"""Registers the backend. Every user of hyperinit imports this, so it must not import Keras."""

from hyperinit.plugins import BackendRegistration, Convention, hookimpl


def load():
    from hyperinit_keras.backend import KerasBackend

    return KerasBackend()


@hookimpl
def hyperinit_backends():
    conventions = {"linear.weight": Convention(("kernel",), transposed=True)}
    return [
        BackendRegistration(
            name="keras", modules=["keras"], interface=1, load=load, conventions=conventions
        )
    ]

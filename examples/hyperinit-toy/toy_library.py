from hyperinit.plugins import Library, LibraryRegistration, hookimpl


class Stacks(Library):
    """The library saves all the layers of a Stack as one tensor."""

    def owns(self, layer):
        from toynet import Stack

        return isinstance(layer, Stack)

    def to_model(self, model, tensors, wanted):
        tensors = dict(tensors)
        if (stacked := tensors.pop("layers", None)) is not None:
            tensors |= {f"layers.{number}": stacked[number] for number in range(stacked.shape[0])}
        return tensors


@hookimpl
def hyperinit_libraries():
    yield LibraryRegistration(name="toynet", module="toynet", interface=1, load=Stacks)

import toynet

from hyperinit import plugins
from hyperinit.plugins import Draw, Normal, Recipe, TensorInfo, UsageError


def patches():
    plain = toynet.Weight.__init__

    def init(weight, shape, std):
        if blocks.current == "meta":
            weight.values = Draw(shape, "float32", Normal(0, std))  # A recipe takes no memory.
        else:
            plain(weight, shape, std)

    return plugins.patched(toynet.Weight, "__init__", init)


blocks = plugins.Blocks(patches)


class ToyBackend(plugins.Backend):
    types = (toynet.Weight,)

    def owns(self, thing):
        return hasattr(thing, "named_weights")

    def init_on_device(self, device, include_buffers):
        return blocks.enter(device)

    def describe(self, model):
        for name, weight in model.named_weights().items():
            recipe = weight.values if isinstance(weight.values, Recipe) else None
            yield TensorInfo(name=name, tensor=weight, spec=self.spec_of(weight), recipe=recipe)

    def install(self, info, values, device):
        info.tensor.values = values

    def read(self, tensor):
        if isinstance(tensor.values, Recipe):
            raise UsageError("This weight is deferred. Materialize or load its model first.")
        return tensor.values

    def write(self, tensor, values):
        tensor.values[...] = values


@plugins.hookimpl
def hyperinit_backends():
    yield plugins.BackendRegistration(name="toy", modules=["toynet"], interface=1, load=ToyBackend)

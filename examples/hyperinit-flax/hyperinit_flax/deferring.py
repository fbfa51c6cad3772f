"""In a block, a layer's ``*_init`` arguments give recipes, and variables hold those."""

from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
from flax import nnx
from jax.extend.core import get_opaque_trace_state as trace_state

from hyperinit import plugins
from hyperinit.plugins import UsageError, patched
from hyperinit_flax.recipes import recipe_of


@dataclass(frozen=True)
class Deferred:
    """What a variable holds in place of an array. Any use of its values is an error."""

    recipe: plugins.Recipe
    sharding: jax.sharding.Sharding | None = None
    origin: plugins.Origin | None = None

    shape = property(lambda self: self.recipe.shape)
    dtype = property(lambda self: self.recipe.dtype)

    def reshape(self, shape, order="C"):  # Attention's kernels are drawn flat.
        return Deferred(self.recipe.reshape(shape)) if order == "C" else self.refuse()

    def refuse(self, *_, **__):
        raise UsageError("This variable is deferred. Materialize or load its model first.")

    __array__ = __jax_array__ = __getitem__ = __setitem__ = refuse

    def __deepcopy__(self, memo):
        return self


def is_deferring():
    """Under vmap or jit, nothing but arrays can come back."""
    return blocks.current is not None and blocks.current.trace == trace_state()


def unboxed(value):
    """``nnx.with_partitioning`` puts an initialiser's result in a box, with its metadata."""
    return value.raw_value if isinstance(value, nnx.VariableMetadata) else value


def record(init, key, shape, dtype=np.float32, **options):
    if options or not is_deferring():
        return init(key, shape, dtype, **options)
    seen = []  # A box cannot leave a trace as its result.
    held = Deferred(recipe_of(lambda *a: seen.append(init(*a)) or unboxed(seen[-1]), shape, dtype))
    return held if unboxed(seen[0]) is seen[0] else replace(seen[0], raw_value=held)


@contextmanager
def patches():
    plain_construct, plain_init = type(nnx.Module).__call__, nnx.Variable.__init__

    def construct(cls, *args, **options):
        if not is_deferring():
            return plain_construct(cls, *args, **options)
        defaults = getattr(cls.__init__, "__kwdefaults__", None) or {}
        for name, init in (defaults | options).items():
            if name.endswith("_init") and callable(init):
                options[name] = partial(record, init)
        blocks.current.modules.append(module := plain_construct(cls, *args, **options))
        return module

    def init(variable, value, **options):
        held = unboxed(value)
        waits = is_deferring() and (isinstance(variable, nnx.Param) or blocks.current.buffers)
        if waits and is_weight(variable, held) and not isinstance(held, Deferred):
            held = Deferred(plugins.Values(np.array(held)), getattr(held, "sharding", None))
        if not isinstance(held, Deferred):
            return plain_init(variable, value, **options)
        plain_init(variable, value, **options | {"eager_sharding": False})
        eager = options.get("eager_sharding", nnx.using_eager_sharding())
        variable.set_metadata("eager_sharding", eager)  # It is part of the model's structure.
        return variable.set_raw_value(replace(held, sharding=annotated(variable) or held.sharding))

    with patched(type(nnx.Module), "__call__", construct), patched(nnx.Variable, "__init__", init):
        yield


blocks = plugins.Blocks(patches)


# --8<-- [start:origins]
@contextmanager
def block_on(device, include_buffers):
    block = SimpleNamespace(buffers=include_buffers, modules=[], trace=trace_state())
    with blocks.enter(block if device == "meta" else None):
        yield
    for model in plugins.outermost(block.modules, children):
        held = {name: v for name, v, _ in variables(model) if type(v.get_raw_value()) is Deferred}
        origins = plugins.trace_origins((name, v, v.recipe) for name, v in held.items())
        for name, variable in held.items():
            variable.set_raw_value(replace(variable.get_raw_value(), origin=origins[name]))
    # --8<-- [end:origins]


def annotated(variable):
    if not variable.get_metadata("out_sharding", None):
        return None
    if (mesh := variable.get_metadata("mesh", None) or jax.sharding.get_mesh()).empty:
        raise UsageError("A variable has a sharding but no mesh. Use jax.set_mesh.")
    return jax.NamedSharding(mesh, nnx.get_partition_spec(variable).get_raw_value())


def is_weight(variable, value):
    is_array = isinstance(value, jax.Array | np.ndarray | Deferred)
    return is_array and not isinstance(variable, nnx.RngState)


def children(module):
    return [child for _, child in nnx.iter_children(module) if isinstance(child, nnx.Module)]


def variables(module, prefix="", above=()):
    """Each variable under every name, with its layer. Flax's own walk gives one name only."""
    for path, member in jax.tree.leaves_with_path(vars(module), nnx.is_data):
        name = prefix + jax.tree_util.keystr(path, simple=True, separator=".")
        if isinstance(member, nnx.Variable) and is_weight(member, member.get_raw_value()):
            yield name, member, module
        elif isinstance(member, nnx.Module) and id(member) not in above:
            yield from variables(member, f"{name}.", (*above, id(module)))

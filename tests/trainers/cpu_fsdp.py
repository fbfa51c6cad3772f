"""accelerate allows FSDP and tensor parallelism only on accelerators. Its code runs on CPUs too."""

import os
from contextlib import contextmanager
from unittest import mock

from accelerate import Accelerator, DistributedType
from accelerate.state import AcceleratorState, GradientState


@contextmanager
def fresh_accelerate():
    """accelerate without the state of an earlier run, which shards on the CPU if it is asked to."""
    start = AcceleratorState.__init__

    def start_with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        start(state, *args, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            if state.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state.mixed_precision)

    def multi_device(accelerator):
        return accelerator.use_distributed and accelerator.parallelism_config is not None

    try:
        with (
            mock.patch.dict(os.environ),
            mock.patch.object(AcceleratorState, "__init__", start_with_fsdp),
            mock.patch.object(Accelerator, "multi_device", property(multi_device)),
        ):
            yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

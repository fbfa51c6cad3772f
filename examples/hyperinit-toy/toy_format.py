import io

import numpy as np

from hyperinit.plugins import CheckpointFormat, hookimpl, stored_at


class Npy(CheckpointFormat):
    name = "npy"

    def recognizes(self, path):
        return path.head.startswith(b"\x93NUMPY\x01\x00")

    def read(self, path):
        header = io.BytesIO(path.head[8:])
        shape, by_columns, dtype = np.lib.format.read_array_header_1_0(header)
        stored = stored_at(path, 8 + header.tell(), shape[::-1] if by_columns else shape, dtype)
        return {path.name.removesuffix(".npy"): stored.T if by_columns else stored}


@hookimpl
def hyperinit_checkpoint_formats():
    yield Npy()

from hyperinit.core.dtypes import Array
from hyperinit.core.random.kernel.transform import Transform

def variants() -> tuple[str, ...]: ...
def draw(
    variant: str,
    transform: Transform,
    key: tuple[int, ...],
    out: Array,
    out_format: int,
    offset: int,
    strides: tuple[int, ...],
    /,
) -> None: ...
def erfinv(variant: str, table: Array, values: Array, out: Array, /) -> None: ...
def convert(
    variant: str, values: Array, values_format: int, out: Array, out_format: int, /
) -> bool: ...
def advise_huge_pages(array: Array, /) -> None: ...

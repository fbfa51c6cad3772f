"""Builds the CPU kernel. Everything else is in pyproject.toml."""

import sysconfig
from glob import glob

from setuptools import Extension, setup

# These follow the user's CFLAGS, and so override them. They go to the linker too, where fast-math
# would add code that makes the whole process flush subnormals to zero.
EXACT = ["-O3", "-fno-fast-math", "-fno-unsafe-math-optimizations", "-ffp-contract=off"]

STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")  # Free-threaded Python has none.

kernel = Extension(
    "hyperinit.core.random.kernel.native",
    sources=["hyperinit/core/random/kernel/native.c"],
    depends=sorted(glob("hyperinit/core/random/kernel/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030A0000")] if STABLE_ABI else [],
    py_limited_api=STABLE_ABI,
    libraries=["m"],
    extra_compile_args=EXACT,
    extra_link_args=EXACT,
    # Without a compiler the package still installs, and NumPy computes the same bits.
    optional=True,
)

setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": STABLE_ABI and "cp310"}})

"""Who competes at what, and the targets. Each module here has its ``JOBS``."""

import importlib
import pkgutil

JOBS = {
    name: job
    for module in pkgutil.iter_modules(__path__)
    for name, job in importlib.import_module(f"{__name__}.{module.name}").JOBS.items()
}

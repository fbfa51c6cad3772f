"""Lets the running virtual environment import the packages of others, after its own."""

import sys
import sysconfig
from pathlib import Path

own = Path(sysconfig.get_path("purelib"))
others = [Path(other).resolve() / own.relative_to(sys.prefix) for other in sys.argv[1:]]

# All folders go on the path first. Then their own .pth files run, as editable installs need.
lines = [*map(str, others), *(f"import site; site.addsitedir({str(each)!r})" for each in others)]
(own / "shared-packages.pth").write_text("\n".join(lines) + "\n")

"""Makes a new virtual environment that sees the packages of the Python that runs this script.

What pip installs there comes first, and changes nothing in the outer environment. venv's own
`--system-site-packages` would miss the packages of an outer virtual environment.
"""

import itertools
import site
import sys
import sysconfig
import venv
from pathlib import Path


def main(folder: str) -> None:
    venv.create(folder, clear=True, symlinks=True, with_pip=True)
    own = sysconfig.get_path("purelib", "venv", {"base": folder})
    sites = {*site.getsitepackages(), site.getusersitepackages()}
    # The paths before the first of those are this script's, PYTHONPATH and the standard library.
    outer = itertools.dropwhile(lambda path: path not in sites, sys.path)
    Path(own, "outer.pth").write_text("\n".join(outer), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1])

"""setup.py takes a compiler as a command line, and CI's pins follow its requirements."""

import runpy
import shlex
import shutil
import subprocess

import jax
import pytest
from support import ROOT, python

at_floors = runpy.run_path(str(ROOT / ".ci/floors.py"))["at_floors"]


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_the_compiler_can_have_a_launcher_such_as_ccache(tmp_path):
    launcher = tmp_path / "my launcher"
    launcher.write_text('#!/bin/sh\necho "$1" > "$0.log"\nexec "$@" -O0\n')
    launcher.chmod(0o755)
    compiler = shlex.join([str(launcher), "cc"])
    python("setup.py", "build_ext", f"--build-lib={tmp_path}", env={"CC": compiler})
    assert (tmp_path / "my launcher.log").read_text() == "cc\n"
    assert b"JaxdataGather" in (tmp_path / "jaxdata/host/libkernels.so").read_bytes()


def test_requirements_and_extras_are_pinned_to_their_floors():
    requirements = [
        "fsspec[http]<3000,>=2024.6",
        'h5py>=3.11; extra == "hdf5"',
        'h5py>=3.11; extra == "all"',
        'pytest>=8; extra == "dev"',
        'backport>=1; python_version < "3"',
    ]
    assert at_floors(requirements) == ["fsspec[http]==2024.6", "h5py==3.11", "pytest>=8"]


def test_a_requirement_without_a_floor_is_refused():
    with pytest.raises(SystemExit, match="s3fs no lower bound"):
        at_floors(['s3fs; extra == "all"'])


def test_the_accelerators_environment_sees_the_jax_of_an_outer_virtual_environment(tmp_path):
    python(".ci/overlay.py", tmp_path)
    program = (
        "import importlib.util, sys; print(sys.prefix, importlib.util.find_spec('jax').origin)"
    )
    found = subprocess.check_output([tmp_path / "bin/python", "-I", "-c", program], text=True)
    assert found.split() == [str(tmp_path), jax.__file__]

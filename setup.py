"""Builds jaxdata, with its small C libraries: the tf.data kernels, and helpers for images."""

import importlib.metadata
import os
import platform
import re
import runpy
import shlex
import shutil
import site
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent
# CC is a command line, such as "ccache gcc" or "gcc -fsanitize=address".
COMPILER = shlex.split(os.environ.get("CC", "").strip() or sysconfig.get_config_var("CC") or "cc")
HAS_COMPILER = shutil.which(COMPILER[0]) is not None
# CHANGELOG.md starts with the same version.
VERSION = re.findall(r'__version__ = "(.+)"', (ROOT / "jaxdata/__init__.py").read_text("utf-8"))[0]
BOUNDS = runpy.run_path(str(ROOT / "jaxdata/lazy.py"))["TENSORFLOW_BOUNDS"]
NATIVE = ROOT / "jaxdata/native"
# These files serve loading and packing, which must work without TensorFlow.
CODECS = {"glance", "shrink", "small_pngs"}


class BuildKernels(build_ext):
    """A library has no Python in it, so it has one name, and any C compiler can build it."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        compiler = COMPILER if HAS_COMPILER else [sys.executable, "-m", "ziglang", "cc"]
        # TensorFlow itself needs AVX on x86-64, so SSE4.1 is always there.
        vectors = ["-march=x86-64", "-msse4.1"] if platform.machine() == "x86_64" else []
        if not HAS_COMPILER:
            vectors = ["-march=x86_64_v2"] if vectors else ["-mcpu=baseline"]
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        # A fused multiply-add would round differently from one processor to the next.
        flags = ["-std=gnu11", "-O3", "-ffp-contract=off", "-fno-trapping-math", "-Wall", *vectors]
        flags += ["-shared", "-fPIC", "-fvisibility=hidden"]
        self.spawn([*compiler, *flags, *ext.sources, "-o", str(target), "-ldl", "-lm"])


def library(name: str, stems: set[str]) -> Extension:
    """The library that some of the C files make."""
    sources = [f"jaxdata/native/{stem}.c" for stem in sorted(stems)]
    headers = sorted(f"jaxdata/native/{path.name}" for path in NATIVE.glob("*.h"))
    return Extension(name, sources, depends=headers)


def tensorflow_requirements() -> list[str]:
    """TensorFlow and what only works with it. JAXDATA_TENSORFLOW names its package, or "none"."""
    # The two packages share their files, so one must not be installed over the other.
    # pip takes these folders off `sys.path` while it builds.
    folders = site.getsitepackages()
    if sys.prefix == sys.base_prefix:  # Outside a virtual environment, pip may act as with --user.
        folders.append(site.getusersitepackages())
    installed = importlib.metadata.distributions(name="tensorflow-cpu", path=folders)
    usual = "tensorflow-cpu" if list(installed) else "tensorflow"
    package = os.environ.get("JAXDATA_TENSORFLOW") or usual
    if package not in ("tensorflow", "tensorflow-cpu", "none"):
        sys.exit(f"JAXDATA_TENSORFLOW is {package!r}. Choose tensorflow, tensorflow-cpu or none.")
    if package == "none":
        return ["numpy>=2.0"]
    return [
        package + BOUNDS["tensorflow"],
        "importlib_resources>=6",  # TFDS imports it without declaring it.
        "numpy" + BOUNDS["numpy"],
        "tensorflow-datasets>=4.9.10",  # 4.9.9 fails with protobuf 7.
    ]


# Every requirement outside "dev" needs a lower bound. `make floors` tests those exact versions.
EXTRAS = {
    "train": ["optax>=0.2.5", "orbax-checkpoint>=0.11.30"],
    "hdf5": ["h5py>=3.11"],
    "tables": ["pyarrow>=17"],
    "kmeans": ["scikit-learn>=1.5"],
    "remote": ["botocore>=1.36", "google-auth[requests]>=2.30"],
    "hub": ["huggingface_hub>=0.34"],
    "ray": ["ray>=2.61"],
}

setup(
    name="jaxdata",
    version=VERSION,
    description="A fast, reproducible image input pipeline for JAX",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=find_packages(include=["jaxdata*"]),
    package_data={"jaxdata": ["py.typed", "sample/*"]},
    ext_modules=[
        library("jaxdata.host.libkernels", {path.stem for path in NATIVE.glob("*.c")} - CODECS),
        library("jaxdata.codecs.libimages", CODECS | {"checksums", "png", "png_filters"}),
    ],
    cmdclass={"build_ext": BuildKernels},
    # Older releases of ziglang cannot compile a single function for AVX-512.
    setup_requires=[] if HAS_COMPILER else ["ziglang>=0.17.1"],
    install_requires=[
        *tensorflow_requirements(),
        "absl-py>=2.1",
        "aiohttp>=3.11",
        "certifi>=2024.7.4",
        "chex>=0.1.90",
        "cloudpickle>=3.0",  # It sends a data set that a script defines to the workers of a save.
        "cramjam>=2.9",  # For the compressed chunks of ArrayRecord files.
        "filelock>=3.13",
        "fsspec>=2024.12",
        "google-crc32c>=1.6",
        "isal>=1.8",  # The PNG decoder borrows its inflater.
        "jax>=0.10",
        "ml_dtypes>=0.5.1",
        "pillow>=11.3",  # Earlier wheels cannot decode AVIF.
        "platformdirs>=4",
        "protobuf" + BOUNDS["protobuf"],
        "psutil>=5.9.4",
        "puremagic>=1.30",
        "scipy>=1.14",
        "simplejpeg>=1.8",
        "tqdm>=4.66",
        "zlib-ng>=0.5.1",  # Its CRC-32 is ten times as fast as zlib's.
    ],
    extras_require={
        **EXTRAS,
        "all": sorted({package for packages in EXTRAS.values() for package in packages}),
        "dev": [
            *("mypy", "packaging", "pytest", "pytest-xdist", "ruff", "setuptools>=77", "uv"),
            "datasets>=5.2",  # It writes the parquet and Arrow files of the tests.
            "aiobotocore",  # Its sessions are accepted in `storage_options`.
            *("flask", "flask-cors", "moto[s3]>=5.1"),  # An S3 server.
        ],
    },
    entry_points={"console_scripts": ["jaxdata = jaxdata.cli.main:main"]},
)

"""The kernels report TensorFlow's failures, and TensorFlow stays away from CUDA."""

import importlib.metadata
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, needs_tensorflow, python

from jaxdata import lazy

pytestmark = needs_tensorflow

REASON = "the reason that TensorFlow gave"


@pytest.fixture(scope="module")
def load_faulty(tmp_path_factory):
    """Loads a copy of the kernels for which a function of TensorFlow's is missing or failing."""
    from jaxdata.host import runtime

    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    built = tmp_path_factory.mktemp("kernels") / "faulty.so"
    sources = [*ROOT.glob("jaxdata/native/*.c"), ROOT / "tests/host/faults.c"]
    flags = ["-shared", "-fPIC", "-fvisibility=hidden", "-Ddlsym=faulty_dlsym"]
    subprocess.run(["cc", *flags, *sources, "-o", built, "-ldl", "-lm"], check=True)
    numbers = itertools.count(10)

    def load(how, function):
        # TensorFlow registers a name once, so each copy's ops get a prefix of their own.
        prefix = f"Fault{next(numbers)}"
        copy = built.with_stem(prefix)
        copy.write_bytes(built.read_bytes().replace(b"Jaxdata", prefix.encode()))
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(how, function)
            module = runtime.load_kernels(copy)
        return getattr(module, f"{prefix}Blank")

    return load


@pytest.mark.parametrize("function", ["TF_NewStatus", "TF_StringCopy"])
@pytest.mark.programs
def test_a_missing_function_is_named(load_faulty, function):
    with pytest.raises(ImportError, match=f"TensorFlow 2.*no C function {function}. Install"):
        load_faulty("MISSING", function)


@pytest.mark.parametrize("function", ["TF_RegisterOpDefinition", "TF_RegisterKernelBuilder"])
@pytest.mark.programs
def test_a_refused_registration_gives_the_op_and_the_reason(load_faulty, function):
    with pytest.raises(ImportError, match=rf"refused the op Fault\w+: {REASON}"):
        load_faulty("FAILING", function)


@pytest.mark.parametrize(
    "function, size, action",
    [
        ("TF_GetInput", 8, "read input 0"),
        ("TF_AllocateOutput", 8, "make output 0"),
        ("TF_SetOutput", 1 << 20, "make output 0"),  # Large outputs come from the pool.
    ],
)
def test_a_failure_in_a_running_op_keeps_its_reason(load_faulty, function, size, action):
    blank = load_faulty("FAILING", function)
    with pytest.raises(lazy.tensorflow().errors.InvalidArgumentError, match=f"{action}: {REASON}"):
        blank(shape=[size])


@pytest.mark.parametrize(
    "shape, message",
    [([-2, -3], "do not fit"), ([1 << 32, 1 << 32], "do not fit"), ([1 << 60], "out of memory")],
)
def test_an_impossible_output_is_an_error_and_not_an_abort(shape, message):
    from jaxdata.host.runtime import kernels, tf

    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        kernels.jaxdata_blank(tf.constant(shape, tf.int64))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_kernels_in_use_are_this_trees_and_are_sanitized_only_by_make_sanitize():
    from jaxdata.host import runtime

    assert runtime.time_after() > 0
    mapped = {line.split(None, 5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
    (library,) = (Path(path) for path in mapped if path.endswith("/libkernels.so"))
    assert library.is_relative_to(ROOT.resolve())
    for check in (b"__asan_report_load", b"__ubsan_handle_add_overflow_abort"):
        assert (check in library.read_bytes()) == ("libasan" in os.environ.get("LD_PRELOAD", ""))


@pytest.mark.programs
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the log of glibc's loader")
def test_a_stream_never_looks_for_the_cuda_driver():
    program = """if True:
        import ctypes, os, sys, jaxdata as jd
        pipeline = jd.Pipeline(jd.load("sample"), batch_size=4, host=[jd.ops.pad_crop(4)])
        next(pipeline.as_numpy()), next(iter(pipeline.as_dataset()))
        assert "TF_ENABLED_DEVICE_TYPES" not in os.environ
        print("The streams have run.", file=sys.stderr, flush=True)
        ctypes.CDLL("libcuda.so.1")
    """
    env = {"LD_DEBUG": "libs", "TF_CPP_MIN_LOG_LEVEL": "0", "JAX_PLATFORMS": "cpu"}
    log = python("-c", program, env=env, check=False).stderr
    streams, _, control = log.partition("The streams have run.")
    assert "libcuda.so" in control, log[-3000:]  # The log does show a search for the driver.
    assert [line for line in streams.splitlines() if "libcuda.so" in line or "cuInit" in line] == []


def test_a_tensorflow_that_is_already_imported_keeps_its_device_types(monkeypatch):
    """TensorFlow aborts if the variable changes after its import."""
    tf, seen = lazy.tensorflow(), []
    monkeypatch.delenv("TF_ENABLED_DEVICE_TYPES", raising=False)
    with monkeypatch.context() as patch:
        patch.setattr("importlib.import_module", lambda _: seen.append(set(os.environ)) or tf)
        lazy.tensorflow.__wrapped__()
    assert ["TF_ENABLED_DEVICE_TYPES" in names for names in seen] == [False]


@pytest.mark.programs
def test_a_clean_run_prints_nothing_and_loads_keras_only_when_it_is_used(monkeypatch):
    program = """if True:
        import gc, os, sys, jaxdata as jd
        host = [jd.ops.pad_crop(4), jd.ops.rand_augment()]
        next(jd.Pipeline(jd.load("sample"), batch_size=4, host=host).for_pmap())
        assert gc.isenabled() and "keras" not in sys.modules
        assert not {"TF_USE_LEGACY_KERAS", "TF_ENABLE_ONEDNN_OPTS"} & os.environ.keys()
        import tensorflow as tf
        from tensorflow.keras import layers
        assert tf.keras.layers.Dense is layers.Dense is sys.modules["keras"].layers.Dense
        from tensorflow.python.util import _pywrap_util_port
        assert not _pywrap_util_port.IsMklEnabled()  # Only some processors would print its notice.
    """
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    result = python("-c", program)
    assert result.stdout + result.stderr == ""


@pytest.mark.parametrize(
    "installed, fix",
    [
        (["tensorflow"], "Run: pip install 'tensorflow>=2.20' 'numpy>=2.0,<2.6'"),
        (["tensorflow-cpu"], "Run: pip install 'tensorflow-cpu>=2.20' 'numpy>=2.0,<2.6'"),
        (["tensorflow", "tensorflow-cpu"], "Run: pip uninstall tensorflow tensorflow-cpu && pip"),
    ],
)
def test_a_failed_import_names_the_versions_and_the_fix(monkeypatch, installed, fix):
    def version(name):
        if name not in (*installed, "numpy"):
            raise importlib.metadata.PackageNotFoundError(name)
        return "2.6.0" if name == "numpy" else "2.22.1"

    def fail(name):
        raise AttributeError("module 'numpy' has no attribute 'gone'")

    with monkeypatch.context() as patch, pytest.raises(ImportError) as caught:
        patch.setattr(importlib.metadata, "version", version)
        patch.setattr(importlib, "import_module", fail)
        lazy.tensorflow.__wrapped__()
    for words in (f"{installed[-1]} 2.22.1, numpy 2.6.0", "no attribute 'gone'", fix):
        assert words in str(caught.value)


def test_a_call_runs_only_the_ops_of_its_own_branch():
    from jaxdata.host.runtime import one_branch, tf

    function = tf.function(lambda n: one_branch(n, [lambda: n + 5, lambda: n * 7]), autograph=False)
    traced = function.get_concrete_function(tf.TensorSpec((), tf.int32))
    assert [int(traced(tf.constant(n))) for n in range(2)] == [5, 7]
    (case,) = (node for node in traced.graph.as_graph_def().node if node.op.endswith("Case"))
    assert not case.attr["_lower_using_switch_merge"].b

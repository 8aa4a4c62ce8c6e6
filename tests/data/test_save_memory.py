"""Saving and packing take the same memory for ten times the rows, however many cores there are."""

import io
import os
import shutil

import numpy as np
import pytest
from image_support import encode, picture
from PIL import Image
from shard_support import write_samples
from support import python

import jaxdata as jd

pytestmark = pytest.mark.programs

# `capped` runs a function with only so much more private memory, and prints its peak in MB.
CAPPED = """
import re, resource, sys, threading, tracemalloc
import numpy as np
import jaxdata as jd
from jaxdata import parallel
from jaxdata.cli import pack
from jaxdata.cli.main import main

parallel.CPUS = 64
threading.stack_size(512 << 10)

def capped(megabytes, function):
    used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (used + (megabytes << 20), resource.RLIM_INFINITY))
    tracemalloc.start()
    function()
    print("peak", tracemalloc.get_traced_memory()[1] >> 20)
    tracemalloc.stop()
"""


def peaks(program, *arguments):
    lines = python("-c", CAPPED + program, *arguments).stdout.splitlines()
    return [int(line.split()[1]) for line in lines if line.startswith("peak")]


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def test_a_save_of_long_ragged_rows(folder):
    program = """
rows = jd.from_arrays(tokens=[np.full(250_000 + n, n, np.int32) for n in range(3)])
for count in (40, 400):
    capped(150, lambda: jd.save(rows.subset(np.arange(count) % 3), sys.argv[1]))
"""
    small, large = peaks(program, folder / "out")
    assert large <= small + 8
    last = jd.load(folder / "out")[398]["tokens"]
    np.testing.assert_array_equal(last, np.full(250_002, 2))


@pytest.mark.parametrize("layout", ["folder", "tars"])
def test_a_pack_of_large_files(folder, layout):
    photo = encode(picture(200, 200)) + bytes(3_000_000)  # Phones put a video after the pixels.
    first = folder / ("0.jpg" if layout == "folder" else "0.tar")
    first.write_bytes(photo) if layout == "folder" else write_samples(first, [photo] * 10)
    for count in (20, 200):
        (folder / str(count)).mkdir()
        for n in range(count if layout == "folder" else count // 10):
            os.link(first, folder / str(count) / f"{n:03}{first.suffix}")
    program = """
for count in (20, 200):
    capped(450, lambda: main(["pack", f"--data={sys.argv[1]}/{count}", f"--out={sys.argv[1]}/out"]))
"""
    assert max(peaks(program, folder)) < 250
    packed = jd.load(folder / "out")
    assert len(packed) == 200
    np.testing.assert_array_equal(packed[199]["image"], Image.open(io.BytesIO(photo)))


def test_a_pack_shrinks_200_megapixels_in_little_memory(folder):
    (folder / "data").mkdir()
    image, exif = Image.new("L", (16320, 12240)), Image.Exif()
    image.paste(200, (0, 0, 8160, 12240))
    exif[0x0112] = 6
    image.save(folder / "data/0.jpg", exif=exif)
    program = """
flags = [f"--data={sys.argv[1]}/data", f"--out={sys.argv[1]}/out", "--max_side=400"]
capped(120, lambda: main(["pack", *flags]))
"""
    peaks(program, folder)
    shrunk = jd.load(folder / "out")[0]["image"].astype(int)
    assert shrunk.shape == (400, 300, 3)
    assert np.abs(shrunk[:190] - 200).max() < 3 and shrunk[210:].max() < 3

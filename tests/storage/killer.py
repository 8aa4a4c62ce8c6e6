"""Kills one kind of write at random moments, and checks what is left after each.

`python killer.py KIND FOLDER` prints how many kills came in time. It is a program of its own
because it forks, which is safe only before JAX has started.
"""

import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

import jaxdata as jd
from jaxdata.data import columns
from jaxdata.writing import packing


def main(kind, folder):
    columns.CHUNK_BYTES = 1 << 14
    old, new = np.random.default_rng(0).integers(0, 256, (2, 200, 16, 16, 3), np.uint8)
    out, cache, shelf = (
        folder / "out",
        Path(os.environ["JAXDATA_CACHE"]),
        jd.Shelf(folder / "shelf"),
    )
    np.savez_compressed(folder / "new.npz", image=new, label=np.zeros(200, int))
    (folder / "files").mkdir()
    for number, pixels in enumerate(new if kind == "listing" else ()):
        Image.fromarray(pixels).save(folder / f"files/{number:03}.png")

    def cached(spec):
        return (
            lambda: shutil.rmtree(cache, ignore_errors=True),
            lambda: jd.load(spec),
            lambda: jd.load(spec),
        )

    reset, write, read = {
        "save": (
            lambda: jd.save(jd.from_arrays(image=old), out),
            lambda: jd.save(jd.from_arrays(image=new), out),
            lambda: jd.load(out),
        ),
        "shelf": (
            lambda: shelf.save("a", {"image": old}),
            lambda: shelf.save("a", {"image": new}),
            lambda: shelf.load("a"),
        ),
        "pack": (
            lambda: shutil.rmtree(out, ignore_errors=True),
            lambda: packing.pack(jd.from_arrays(image=new), out, max_side=None, quality=None),
            lambda: jd.load(out),
        ),
        "cache": cached(folder / "new.npz"),
        "listing": cached(folder / "files"),
        "download": cached((folder / "new.npz").as_uri()),
    }[kind]

    moments, killed, longest = random.Random(0), 0, 0.2
    for _ in range(200):
        reset()
        if not (child := os.fork()):
            write()
            os._exit(0)
        time.sleep(moments.uniform(0, longest))
        os.kill(child, signal.SIGKILL)
        in_time = os.WIFSIGNALED(os.waitpid(child, 0)[1])
        killed, longest = killed + in_time, longest * (1.1 if in_time else 0.7)
        try:
            found = read()["image"]
            assert np.array_equal(found, new) or (
                kind in ("save", "shelf") and np.array_equal(found, old)
            )
        except jd.DataError:
            assert kind == "pack" and in_time
        write()
        assert np.array_equal(read()["image"], new)
        if killed == 10:
            break
    print(killed)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

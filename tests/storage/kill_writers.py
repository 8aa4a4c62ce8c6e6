"""Kills the writers of several parts at random moments, and loads the data set all the while.

`python kill_writers.py FOLDER SEED` prints the number of kills and of rows. It is a program of its
own because it forks, which is safe only before JAX has started.
"""

import mmap
import os
import random
import signal
import sys
import time

import numpy as np

import jaxdata as jd
from jaxdata.data.growth import earlier_runs

PARTS, KILLS, SPAN = 3, 40, 1_000_000


def rows(ids):
    """The one right content of the rows with these ids."""
    return {
        "id": ids,
        "image": (ids[:, None] + np.arange(300)).astype(np.uint8).reshape(-1, 10, 10, 3),
        "prompt": [str(n) * (n % 3) for n in ids],
    }


def write_forever(folder, part, chance, progress):
    """`progress` gets the length of the last flush that ended, and of the last that began."""
    with jd.writer(folder, part=part) as out:
        assert len(out) == progress[0]
        while True:
            out.append(**rows(part * SPAN + len(out) + np.arange(chance.randint(1, 5))))
            if chance.random() < 0.3:
                progress[1] = len(out)
                out.flush()
                progress[0] = len(out)
                time.sleep(chance.uniform(0, 0.002))


def main(folder, seed):
    chance, children, seen = random.Random(seed), {}, []
    progress = np.frombuffer(mmap.mmap(-1, PARTS * 16), np.int64).reshape(PARTS, 2)

    def start(part):
        own = random.Random(chance.random())
        if not (child := os.fork()):
            try:
                write_forever(folder, part, own, progress[part])
            finally:
                os._exit(1)
        children[part] = child

    def kill(part):
        os.kill(children[part], signal.SIGKILL)
        assert os.WIFSIGNALED(os.waitpid(children.pop(part), 0)[1]), "The writer failed."

    try:
        for part in range(PARTS):
            start(part)
        deadline = time.monotonic() + 60
        while not progress[:, 0].all() and time.monotonic() < deadline:
            time.sleep(0.01)
        for _ in range(KILLS):
            time.sleep(chance.uniform(0, 0.03))
            kill(part := chance.randrange(PARTS))
            seen.append(ids := jd.load(folder)["id"])
            count = np.count_nonzero(ids // SPAN == part)
            assert count in progress[part], (count, progress[part])
            progress[part] = count
            start(part)
    finally:
        for part in list(children):
            kill(part)
    data = jd.load(folder)
    counts = np.bincount(data["id"] // SPAN)
    assert (counts >= progress[:, 0]).all()
    ids = np.concatenate([part * SPAN + np.arange(count) for part, count in enumerate(counts)])
    for field, values in rows(ids).items():
        assert np.array_equal(data[field], values), field
    for then in seen:
        runs = earlier_runs(data, len(then))[0]
        assert np.array_equal(np.concatenate([ids[a:b] for a, b in runs]), then)
    print(len(seen), len(data))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))

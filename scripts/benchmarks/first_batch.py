"""Times the way from a cold start to the first batch, beside the import of TensorFlow.

Each run is a new process with an empty jaxdata cache. It loads a folder of JPEGs, and takes one
batch with a random resized crop and a flip. All figures are CPU-seconds, on all threads.

Example:
  python scripts/benchmarks/first_batch.py --jpeg=imagenet/val --baseline=../older_checkout
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from absl import app, flags

FLAGS = flags.FLAGS
flags.DEFINE_string("jpeg", None, "A folder with JPEGs below it.", required=True)
flags.DEFINE_integer("batch_size", 32, "Rows of the batch.", lower_bound=1)
flags.DEFINE_string("baseline", None, "A built checkout of jaxdata, to compare with.")
flags.DEFINE_integer("rounds", 7, "Times to run each program, in turn.", lower_bound=1)

_PLAIN_IMPORT = """if True:
    import json, time, jax
    began = time.process_time()
    import tensorflow
    print(json.dumps({"import tensorflow": time.process_time() - began}))
"""
_FIRST_BATCH = """if True:
    import json, sys, time, zlib, jax
    found, began = {}, time.process_time()
    def lap(name):
        global began
        found[name], began = time.process_time() - began, time.process_time()
    import jaxdata as jd
    lap("import jaxdata")
    jd.lazy.tensorflow()
    lap("import tensorflow")
    source = jd.load(sys.argv[1])
    lap("load")
    host = [jd.ops.random_resized_crop(224), jd.ops.flip()]
    pipeline = jd.Pipeline(source, batch_size=int(sys.argv[2]), host=host)
    lap("build")
    with pipeline.as_numpy() as stream:
        batch = next(stream)
        lap("open and first batch")
    found["after the imports"] = found["load"] + found["build"] + found["open and first batch"]
    found["checksum"] = zlib.crc32(b"".join(batch[name].tobytes() for name in sorted(batch)))
    print(json.dumps(found))
"""


def run(program: str, checkout: str | Path) -> dict[str, float]:
    """Runs a program on the jaxdata of a checkout, and returns what it reports."""
    with tempfile.TemporaryDirectory() as cache:
        arguments = [os.path.abspath(FLAGS.jpeg), str(FLAGS.batch_size)]
        env = {**os.environ, "JAXDATA_CACHE": cache}
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        command = [sys.executable, "-c", program, *arguments]
        return json.loads(subprocess.check_output(command, cwd=checkout, env=env))


def main(_: list[str]) -> None:
    here = Path(__file__).parents[2]
    programs: dict[str, tuple[str, str | Path]] = {
        "TensorFlow alone": (_PLAIN_IMPORT, here),
        "jaxdata": (_FIRST_BATCH, here),
    }
    programs |= {"baseline": (_FIRST_BATCH, FLAGS.baseline)} if FLAGS.baseline else {}
    # The first round compiles the byte code, and fills the system's page cache.
    rounds = [{k: run(*x) for k, x in programs.items()} for _ in range(FLAGS.rounds + 1)][1:]
    medians = {
        name: {stage: statistics.median(x[name][stage] for x in rounds) for stage in first}
        for name, first in rounds[0].items()
    }
    plain = medians["TensorFlow alone"]["import tensorflow"]
    for name, stages in medians.items():
        checksum = stages.pop("checksum", None)
        print(name + (f", whose batch has the checksum {int(checksum):08x}" if checksum else ""))
        for stage, seconds in stages.items():
            print(f"  {stage:22}{seconds:6.2f} s {seconds / plain:6.0%} of TensorFlow's import")


if __name__ == "__main__":
    app.run(main)

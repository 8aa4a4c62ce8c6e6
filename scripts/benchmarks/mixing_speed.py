"""Times carried, weighted and continued streams beside a plain mix of the same rows and ops.

The rows are the bundled sample's small images, where the plan is the largest part of the work.

Examples:
  python scripts/benchmarks/mixing_speed.py
  python scripts/benchmarks/mixing_speed.py --batch_size=512 --rows=5000000 --seconds=2
"""

import numpy as np
from absl import app, flags

import jaxdata as jd
from jaxdata import ops
from jaxdata.cli import common, measure

FLAGS = flags.FLAGS
common.define_data_flags(FLAGS, "sample")
flags.DEFINE_integer("rows", 1_000_000, "Rows of each mix, which repeat --data.", lower_bound=1000)
flags.DEFINE_integer("batch_size", 1024, "Rows in a batch. At least 400.", lower_bound=400)
flags.DEFINE_float("seconds", 0.5, "How long each stream runs in each round.", lower_bound=0.01)
flags.DEFINE_integer("rounds", 5, "Times to run each stream, in turn.", lower_bound=1)


def pipelines() -> dict[str, dict[str, jd.Pipeline]]:
    """Groups of pipelines. The first of each is the plain mix that the others are compared with."""
    random, data = np.random.default_rng(0), common.load_source(FLAGS).select("image", "label")
    data = data.subset(random.integers(len(data), size=FLAGS.rows))
    real, extra = data.subset(slice(FLAGS.rows // 20)), data.subset(slice(FLAGS.rows // 20, None))
    many = [data.subset(slice(first, None, 100)) for first in range(100)]

    def make(
        sources: list[jd.Source], rounding: str, repeat: tuple[int, ...] | int = 1
    ) -> jd.Pipeline:
        weights = [0.3, 0.7] if len(sources) == 2 else [1 + n / 99 for n in range(100)]
        mix, host = jd.mix(sources, weights, rounding=rounding), [ops.pad_crop(4), ops.flip()]
        return jd.Pipeline(mix, batch_size=FLAGS.batch_size, repeat=repeat, host=host)

    before = make([real, extra.subset(slice(len(extra) // 2))], "batch").state_at(1)
    return {
        "2 sources": {
            "plain": make([real, extra], "batch"),
            "carried": make([real, extra], "carry"),
            "weighted": make([real, extra.weighted(random.random(len(extra)))], "batch"),
            "grown": make([real, extra], "batch").continued(before),
        },
        "repeat=(3, 1)": {
            "plain": make([real, extra], "batch", (3, 1)),
            "carried": make([real, extra], "carry", (3, 1)),
        },
        "100 sources": {"plain": make(many, "batch"), "carried": make(many, "carry")},
    }


def rates(pipeline: jd.Pipeline) -> tuple[float, float]:
    """Images per second and per CPU-second of a stream that has got going."""
    with pipeline.as_numpy() as stream:
        next(stream)
        measure.rate(stream, FLAGS.batch_size, FLAGS.seconds / 4)
        return measure.rate(stream, FLAGS.batch_size, FLAGS.seconds)


def run() -> None:
    print(f"{'':24}{'images/s':>12}{'of plain':>10}{'per CPU-s':>12}{'of plain':>10}")
    for group, members in pipelines().items():
        rounds = [[rates(pipeline) for pipeline in members.values()] for _ in range(FLAGS.rounds)]
        medians = np.median(rounds, axis=0)
        for name, (wall, cpu), shares in zip(members, medians, medians / medians[0], strict=True):
            print(f"{group:15}{name:9}{wall:12,.0f}{shares[0]:10.0%}{cpu:12,.0f}{shares[1]:10.0%}")


def main(_: list[str]) -> None:
    with common.reported("mixing_speed"):
        run()


if __name__ == "__main__":
    app.run(main)

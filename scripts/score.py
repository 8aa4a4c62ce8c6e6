"""Gives generated images the pseudo-labels and scores of a classifier that train.py has trained.

Each row gets `label`, the likeliest class, and `score`, that class's probability. If the job is
killed, or the data has grown, the same command computes only the rows that lack them.

Examples:
  python scripts/score.py --data=generated --workdir=runs/real --out=scores
  python scripts/train.py --extra=generated --joined=scores --top_k=1000 --cutmix
"""

import hashlib

import jax
import numpy as np
from absl import app, flags
from training import hosts, model
from training.checkpoints import last_parameters

import jaxdata as jd
from jaxdata import ops
from jaxdata.cli import common

FLAGS = flags.FLAGS
common.define_data_flags(FLAGS)
hosts.define_flags()
flags.DEFINE_string("workdir", None, "The --workdir of train.py, with the classifier's checkpoint.")
flags.DEFINE_string("out", None, "The folder or URL for the results.")
flags.DEFINE_integer("size", 64, "The crop of images that vary in size.", lower_bound=1)
flags.DEFINE_integer("batch_size", 1024, "Rows that all hosts take together.", lower_bound=1)


@jax.jit
def classify(params: model.Params, image: jax.Array) -> dict[str, jax.Array]:
    chances = jax.nn.softmax(model.logits(params, image))
    return {"label": chances.argmax(-1), "score": chances.max(-1)}


def main(_: list[str]) -> None:
    with common.reported("score"):
        out, workdir = (common.required(FLAGS, name) for name in ("out", "workdir"))
        hosts.join()
        source = common.load_source(FLAGS).select("image")
        params = last_parameters(workdir)
        # The results name their classifier, so that another one's are refused and not continued.
        weights = hashlib.sha256(b"".join(x.tobytes() for x in jax.tree.leaves(params)))

        def mark(key: jax.Array, batch: dict[str, jax.Array]) -> dict[str, jax.Array]:
            return batch

        mark.__name__ = f"weights_{weights.hexdigest()[:8]}"
        on_devices = jax.device_put(params, hosts.replicated_here())
        scored = jd.annotate(
            source,
            lambda batch: classify(on_devices, batch["image"]),
            out,
            batch_size=FLAGS.batch_size,
            host=[ops.resize_center_crop(FLAGS.size)] * (None in source.spec["image"].shape),
            device=[ops.to_float(), ops.normalize(*jd.stats.HALF), ops.per_batch(mark)],
            storage_options=common.load_options(FLAGS).get("storage_options"),
        )
        counts = np.bincount(scored["label"]).tolist()
        print(f"{out} has the scores of {len(scored):,} rows. Their labels count {counts}")


if __name__ == "__main__":
    app.run(main)

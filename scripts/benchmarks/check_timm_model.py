"""Checks that a pretrained model sees the same in our evaluation batches as in timm's own.

It downloads the model from huggingface.co. timm can be in an environment of its own.

Example:
  python scripts/benchmarks/check_timm_model.py --jpeg=imagenet/val --timm_python=timm/bin/python
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from absl import app, flags

import jaxdata as jd
from jaxdata.cli import common
from jaxdata.formats.folder_tree import Folder
from jaxdata.io.tree import Node

FLAGS = flags.FLAGS
flags.DEFINE_string("jpeg", None, "A folder of images, at any depth.")
flags.DEFINE_string("model", "timm/resnet18.a1_in1k", "The model's name on huggingface.co.")
flags.DEFINE_integer("rows", 1000, "The most images to use.", lower_bound=1)
flags.DEFINE_string("timm_python", sys.executable, "A Python that has timm installed.")

TARGET = 0.98


def ask_timm(*arguments: object) -> dict:
    helper = Path(__file__).parent / "contenders" / "with_timm.py"
    command = [FLAGS.timm_python, helper, FLAGS.model, *arguments]
    return json.loads(subprocess.check_output(list(map(str, command))))


def main(_: list[str]) -> None:
    with common.reported("check_timm_model"), tempfile.TemporaryDirectory() as scratch:
        folder = Path(common.required(FLAGS, "jpeg")).resolve()
        paths = [f"{folder}/{name}" for name in Folder.of(Node.of(folder)).paths()[: FLAGS.rows]]
        source, config = jd.from_files(paths), ask_timm()
        pipeline = jd.recipes.timm_imagenet(
            source,
            train=False,
            batch_size=8 * jax.device_count(),
            size=config["input_size"][1:],
            interpolation=config["interpolation"],
            crop_pct=config["crop_pct"],
            stats=(config["mean"], config["std"]),
        )
        ours = [
            np.asarray(batch["image"])[np.asarray(batch["_mask"])] for batch in pipeline.for_jit()
        ]
        np.savez(
            Path(scratch, "ours.npz"),
            image=np.concatenate(ours),
            path=paths,
        )
        result = ask_timm(Path(scratch, "ours.npz"))
    print(
        f"The same top-1 class for {result['same']} of {len(source)} images (target: {TARGET:.0%})."
    )
    print(f"Pixels differ by {result['levels']:.3f} levels on average.")
    sys.exit(result["same"] < TARGET * len(source))


if __name__ == "__main__":
    app.run(main)

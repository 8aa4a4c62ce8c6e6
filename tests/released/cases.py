"""What the golden tests compute. Only public calls are used, so any release can run this file.

`record.py` stores the results of a release, and the tests compare today's results with them.
"""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

import jaxdata as jd
from jaxdata import ops, splits

STORED = Path(__file__).parent.parent / "stored"
_RANDOM = np.random.RandomState(0)
PHOTOS = jd.from_arrays(
    image=_RANDOM.randint(20, 230, (24, 8, 10, 3)).astype(np.uint8), label=np.arange(24) % 5
)
POOL = jd.from_arrays(row=np.arange(120), label=_RANDOM.randint(0, 6, 120))


def noise(key, example):
    # The key itself is pinned, since jax.random may change its bits between JAX's versions.
    return {**example, "seen": jax.random.key_data(key)}


def batch_noise(key, batch):
    return {**batch, "seen": jnp.tile(jax.random.key_data(key), (len(batch["label"]), 1))}


def tensorflow_noise(seed, example):
    return {"image": example["image"], "seen": seed}


FLOAT = ops.to_float()
DEVICE = {
    "flip": [ops.flip()],
    "vertical_flip": [ops.vertical_flip(probability=0.7)],
    "pad": [ops.pad(1), ops.pad(2, mode="reflect")],
    "pad_crop": [ops.pad_crop(2)],
    "pad_crop reflect": [ops.pad_crop(2, mode="reflect")],
    "random_crop": [ops.random_crop((5, 6))],
    "center_crop": [ops.center_crop(5)],
    "resize": [ops.resize((5, 7), interpolation="random")],
    "random_resized_crop": [ops.random_resized_crop(6, interpolation="random", antialias=False)],
    "resize_center_crop": [ops.resize_center_crop(6, 1, mode="border", fill=(1, 2, 3), trim=1)],
    "color_jitter": [ops.color_jitter(0.4, 0.4, 0.4, 0.1, probability=0.8)],
    "grayscale": [ops.grayscale(probability=0.5)],
    "blur": [ops.blur(kernel_size=5, probability=0.7)],
    "rand_augment": [ops.rand_augment("rand-m9-mstd0.5-inc1", interpolation="random")],
    "rand_augment weighted": [ops.rand_augment("rand-m7-mstd101-p0.9-t3aw")],
    "auto_augment": [ops.auto_augment("v0-mstd0.5")],
    "auto_augment 3a": [ops.auto_augment("3a")],
    "augmix": [ops.augmix("augmix-m5-w2")],
    "aug_splits": [ops.aug_splits(3, [ops.flip(), ops.cutout(3)]), ops.grayscale(probability=0.5)],
    "normalize": [FLOAT, ops.normalize(*jd.stats.CIFAR10)],
    "standardize": [FLOAT, ops.standardize()],
    "cutout": [ops.cutout(4)],
    "random_erasing": [FLOAT, ops.random_erasing(probability=0.8, count=2, split=True)],
    "random_erasing rand": [FLOAT, ops.random_erasing(probability=0.8, mode="rand")],
    "random_erasing pixel": [FLOAT, ops.random_erasing(probability=0.8, mode="pixel")],
    "one_hot": [ops.one_hot(5, smoothing=0.1)],
    "mixup": [FLOAT, ops.mixup(num_classes=5, alpha=0.8, group=8)],
    "mixup or cutmix": [ops.mixup(num_classes=5, cutmix_alpha=1, mode="elem", probability=0.8)],
    "cutmix": [ops.cutmix(num_classes=5, mode="pair", group=4)],
    "cutmix minmax": [ops.cutmix(num_classes=5, minmax=(0.2, 0.8), mode="elem")],
    "function": [ops.flip(), noise],
    "per_batch": [ops.per_batch(batch_noise, group=4)],
}


def pipeline(**options):
    return jd.Pipeline(PHOTOS, batch_size=16, seed=11, **options)


def delivered(made, step=2):
    return jax.device_get(made.on_device(made.batch_at(step)))


def rows(parts):
    return {str(place): part["row"] for place, part in enumerate(parts)}


def cohort(**options):
    clients = splits.dirichlet(PHOTOS, 5, alpha=1.0, seed=1)
    options = {"clients_per_round": 3, "batch_size": 2, "seed": 4} | options
    cohorts = jd.federated.Cohorts(clients, host=[ops.flip()], device=[ops.cutout(3)], **options)
    return jax.device_get(cohorts.on_device(cohorts.at(1)))


def federated_recipe():
    cohorts = jd.recipes.federated_cifar100(
        splits.iid(PHOTOS, 4, seed=0), crop=6, clients_per_round=2, batch_size=3
    )
    return jax.device_get(cohorts.on_device(cohorts.at(5)))


def deepmind():
    """Its quotas are fixed by name, since rounding 4.8 rows to 4 is no longer the default."""
    options = {"batch_size": 16, "repeat": 2, "cutmix": True, "held_out": 4}
    made = jd.recipes.deepmind(PHOTOS, PHOTOS, **options).train
    if hasattr(made.data, "rounding"):
        made = dataclasses.replace(made, data=dataclasses.replace(made.data, rounding="batch"))
    return delivered(made)


def novelty():
    folds = splits.kfold(POOL, 4, seed=1)
    return rows(splits.novelty(folds, test_fold=1, inliers=[2, 3], outlier_share=0.3, seed=2))


def client_order():
    clients = jd.federated.Clients(POOL, {str(number): 10 for number in range(12)})
    return {"ids": np.array(clients.shuffled_ids(seed=3), int)}


SEEDED = {
    **{
        f"op {name}": lambda d=device: delivered(pipeline(device=d))
        for name, device in DEVICE.items()
    },
    "op tensorflow": lambda: pipeline(host=[ops.flip(), ops.tensorflow(tensorflow_noise)]).batch_at(
        2
    ),
    "split iid": lambda: rows(splits.iid(POOL, 7, seed=3)),
    "split dirichlet": lambda: rows(splits.dirichlet(POOL, 7, alpha=0.2, seed=3, min_size=6)),
    "split by_class": lambda: rows(splits.by_class(POOL, 9, num_classes=6)),
    "split by_field": lambda: rows(splits.by_field(POOL, "label").values()),
    "split kfold": lambda: rows(splits.kfold(POOL, 5, seed=3)),
    "split novelty": novelty,
    "split shuffled": lambda: rows([splits.shuffled(POOL, seed=3)]),
    "split split": lambda: rows(splits.split(POOL, [0.5, 0.3], seed=3)),
    "split stratified": lambda: rows(splits.split(POOL, [50, 31], seed=3, stratify=True)),
    "split shards": lambda: rows(splits.shards(POOL, 7, seed=3)),
    "split shadow_masks": lambda: {"masks": splits.shadow_masks(POOL, 6, seed=3)},
    "cohort": cohort,
    "cohort without padding": lambda: cohort(steps=4, epochs=None),
    "cohort in order": lambda: cohort(shuffle=False),
    "client order": client_order,
    "recipe federated": federated_recipe,
    "recipe cifar10": lambda: delivered(jd.recipes.cifar10(PHOTOS, batch_size=8)),
    "recipe imagenet": lambda: delivered(jd.recipes.imagenet(PHOTOS, batch_size=4, size=20)),
    "recipe timm": lambda: delivered(
        jd.recipes.timm_imagenet(PHOTOS, batch_size=8, size=8, grayscale=0.3, vertical_flip=0.5)
    ),
    "recipe deepmind": deepmind,
}


def resumable(folder):
    """Pipelines whose saved states must keep resuming: every op, and every kind of view."""
    for number in range(3):
        (folder / str(number % 2)).mkdir(exist_ok=True)
        pixels = np.full((9 + number, 7, 3), 40 * number, np.uint8)
        Image.fromarray(pixels).save(folder / f"{number % 2}/{number}.png", compress_level=0)
    wide = jd.from_arrays(image=np.arange(2 * 56 * 56 * 3).reshape(2, 56, 56, 3) % 251)
    labels = [POOL.select("label").subset(slice(start, None, 7)) for start in (1, 2)]
    data = {
        "wide rows": wide,
        "subset": POOL.subset([5, 3, 99]),
        "concat": jd.concat([POOL, POOL]),
        "concat of views": jd.concat([POOL.subset([1, 2]), POOL, POOL.subset([7])]),
        "concat of selections": jd.concat(labels),
        "saved": jd.load(STORED / "source-v1"),
        "sample": jd.load("sample", "test"),
    }
    made = {name: jd.Pipeline(source, batch_size=2, epochs=3) for name, source in data.items()}
    for name, path in (("folder", folder), ("tiles", STORED / "tiles-v1")):
        made[name] = jd.Pipeline(jd.load(path), batch_size=2, shuffle=False, host=[ops.resize(4)])
    return made | {name: pipeline(device=device) for name, device in DEVICE.items()}


def signatures():
    """The parameters of every public function, class and method, as `[name, kind, default]`."""

    def shown(default):
        if default is inspect.Parameter.empty:
            return None
        return getattr(default, "__name__", None) or repr(default)

    def parameters(value):
        if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
            return []
        found = inspect.signature(value).parameters.values()
        return [[p.name, p.kind.name, shown(p.default)] for p in found]

    found = {}
    for path in ("", ".ops", ".stats", ".splits", ".federated", ".recipes", ".datasets"):
        module = importlib.import_module(f"jaxdata{path}")
        for name in module.__all__:
            value, key = getattr(module, name), f"jaxdata{path}.{name}"
            # Users get objects of these classes from other calls, and never build one.
            built = name not in ("Source", "Stream", "Resident", "Clients")
            found[key] = parameters(value) if built else []
            for member in vars(value) if inspect.isclass(value) else ():
                is_field = dataclasses.is_dataclass(value) and member in value.__annotations__
                if not member.startswith("_") and not is_field:
                    found[f"{key}.{member}"] = parameters(getattr(value, member))
    return found


def flags(root):
    """The flags of each command and script."""
    from absl.flags import FlagValues

    found = {}
    for command in importlib.import_module("jaxdata.cli.main").COMMANDS:
        importlib.import_module(f"jaxdata.cli.{command}").define_flags(values := FlagValues())
        found[f"jaxdata {command}"] = sorted(values)
    for script in sorted([*root.glob("scripts/*.py"), *root.glob("scripts/benchmarks/*.py")]):
        text = script.read_text()
        if "hosts.define_flags" in text:
            text += (root / "scripts/training/hosts.py").read_text()
        names = re.findall(r'DEFINE_\w+\(\s*f?"([^"]+)"', text)
        found[f"scripts/{script.name}"] = sorted(names)
    return found

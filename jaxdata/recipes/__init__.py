"""Ready pipelines. `data` is a source, or anything that `load` takes.

With `train=False`, a recipe makes one ordered, padded pass without augmentation.
"""

from jaxdata.federated.recipe import federated_cifar100
from jaxdata.recipes.large import imagenet, timm_imagenet
from jaxdata.recipes.small import cifar10, cifar100, deepmind, mnist

__all__ = [
    "cifar10",
    "cifar100",
    "deepmind",
    "federated_cifar100",
    "imagenet",
    "mnist",
    "timm_imagenet",
]

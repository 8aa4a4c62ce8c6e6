"""Functions that build the standard pipelines of common data sets and papers."""

from jaxdata.recipes.large import big_vision, clip, imagenet, timm_imagenet
from jaxdata.recipes.multi_view import dino, fixmatch, simclr
from jaxdata.recipes.small import cifar10, cifar100, deepmind, federated_cifar100, mnist

__all__ = [
    "big_vision",
    "cifar10",
    "cifar100",
    "clip",
    "deepmind",
    "dino",
    "federated_cifar100",
    "fixmatch",
    "imagenet",
    "mnist",
    "simclr",
    "timm_imagenet",
]

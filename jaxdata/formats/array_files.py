"""The formats that hold arrays. The package `arrays` reads them all in one way."""

from collections.abc import Callable
from typing import Any

from jaxdata.formats.arrays import classic, folders, hdf5, loading, mat, numpy_files, pickles
from jaxdata.formats.arrays.loading import Container
from jaxdata.formats.arrays.parts import taking_request
from jaxdata.formats.protocol import Format


def _format(name: str, rank: int, recognises: Callable[..., bool], read: Any, *more: str) -> Format:
    joins = isinstance(read, Container)
    load = taking_request(read.load if joins else read, *more)
    return Format(name, recognises, load, rank, joins_paths=joins)


FORMATS = (
    _format("npz", 10, numpy_files.is_npz, loading.NPZ),
    _format("safetensors", 12, numpy_files.is_safetensors, loading.SAFETENSORS),
    _format("npy", 15, numpy_files.is_npy, loading.NPY),
    _format("hdf5", 20, hdf5.is_hdf5, Container(hdf5.Datasets)),
    _format("idx", 25, classic.is_idx, classic.load_idx),
    _format("cifar", 30, classic.is_cifar, classic.load_cifar),
    _format("pickle", 45, pickles.is_pickle, Container(pickles.opened)),
    _format("mat", 46, mat.is_mat, Container(mat.Variables, inside=mat.svhn_files)),
    _format("arrays", 80, folders.is_array_tree, folders.load, *folders.OPTIONS),
)

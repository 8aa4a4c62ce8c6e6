"""The formats that hold arrays, all of which are read in one way.

A container, such as npz or HDF5, is a `NamedArrays` that only finds arrays. `named.py` chooses
among those of one file, `gathering.py` among several files, and `parts.py` makes the source.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from jaxdata.data.source import Source
from jaxdata.formats.arrays import classic, folders, gathering, hdf5, mat, numpy_files, pickles
from jaxdata.formats.arrays.parts import ArrayOptions
from jaxdata.formats.protocol import Format


def _format(name: str, rank: int, recognises: Callable[..., bool], read: Any, *more: str) -> Format:
    """`read` is a container, or a function `read(node, request, **more)`."""
    joins = isinstance(read, type)
    read = functools.partial(gathering.load, read) if joins else read
    shared = inspect.signature(ArrayOptions).parameters

    def load(files: Any, split: str | None = None, **options: Any) -> Source:
        known = {name: options.pop(name) for name in shared if name in options}
        return read(files, ArrayOptions(split, **known), **options)

    # The parameters of a format's `load` are its options.
    files = next(iter(inspect.signature(load).parameters.values()))
    own = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in more]
    load.__signature__ = inspect.Signature([files, *shared.values(), *own])  # type: ignore[attr-defined]
    return Format(name, recognises, load, rank, joins_paths=joins)


FORMATS = (
    _format("npz", 10, numpy_files.Npz.recognises, numpy_files.Npz),
    _format("safetensors", 12, numpy_files.Safetensors.recognises, numpy_files.Safetensors),
    _format("npy", 15, numpy_files.Npy.recognises, numpy_files.Npy),
    _format("hdf5", 20, hdf5.is_hdf5, hdf5.Datasets),
    _format("idx", 25, classic.is_idx, classic.load_idx),
    _format("cifar", 30, classic.is_cifar, classic.load_cifar),
    _format("pickle", 45, pickles.is_pickle, pickles.Pickled),
    _format("mat", 46, mat.is_mat, mat.Variables),
    _format("arrays", 80, folders.is_array_tree, folders.load, *folders.OPTIONS),
)

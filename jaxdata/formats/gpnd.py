"""Reads GPND's `data_fold_N.pkl` files, each a pickled list of `(label, image)` pairs."""

import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxdata.data import saved
from jaxdata.data.columns import chunks
from jaxdata.data.fields import make_column
from jaxdata.data.source import Source
from jaxdata.errors import DataError, MissingFileError
from jaxdata.formats.discovery import sniff
from jaxdata.formats.readers import unpickle
from jaxdata.store import cache
from jaxdata.store.writer import Writer

_NAME = re.compile(r"data_fold_(0|[1-9][0-9]*)\.pkl")


def find(folder: str | os.PathLike[str]) -> list[Path]:
    """Returns the fold files of a folder, in numerical order.

    A missing number is an error, because the later folds would otherwise get the wrong indices.
    """
    folder = Path(folder).expanduser()
    matches = (_NAME.fullmatch(path.name) for path in sniff.visible(folder))
    numbers = sorted(int(match[1]) for match in matches if match)
    missing = min(set(range(len(numbers) + 1)) - set(numbers))
    if not numbers or missing < len(numbers):
        raise MissingFileError(
            f"{folder} has no data_fold_{missing}.pkl; found the folds {numbers}. "
            "Give the folder that holds all of them, numbered from 0."
        )
    return [folder / f"data_fold_{number}.pkl" for number in numbers]


def load_fold(path: Path) -> Source:
    """Returns one fold as a source. The file is converted once, into the cache."""

    def build(out: Writer) -> None:
        labels, images = _pairs(path, unpickle.unpickle(path, unpickle.read_limited(path)))
        # A pickle can refer to one image many times, so the fold may be far larger than the file.
        cache.require_room(str(path), len(images) * images[0].nbytes)
        label = make_column(str(path), "label", labels).take(np.arange(len(labels)))
        for rows in chunks(len(images), images[0].nbytes):
            saved.append_fields(out, str(path), {"image": images[rows], "label": label[rows]})

    return saved.cached_source("fold", str(path), cache.identity([path]), build)


def _pairs(path: Path, content: Any) -> tuple[list[int], list[np.ndarray]]:
    """Checks what was unpickled from a fold file, and returns its labels and its images."""
    fix = "A fold is a list of (integer label, uint8 image) pairs; write it again that way."
    if not isinstance(content, list | tuple) or not content:
        empty = isinstance(content, list | tuple)
        raise DataError(f"{path} holds {'no rows' if empty else _shown(content)}. {fix}")
    labels: list[int] = []
    images: list[np.ndarray] = []
    for row, pair in enumerate(content):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise DataError(f"{path}: row {row} is {_shown(pair)}, not a pair. {fix}")
        label, image = map(unpickle.plain, pair)
        if not isinstance(label, int) or not isinstance(image, np.ndarray):
            raise DataError(f"{path}: row {row} is ({_shown(label)}, {_shown(image)}). {fix}")
        if images and (image.shape, image.dtype) != (images[0].shape, images[0].dtype):
            raise DataError(
                f"{path}: the image in row {row} is {_shown(image)}, but in row 0 it is "
                f"{_shown(images[0])}. Give all images one shape and type."
            )
        labels.append(label)
        images.append(image)
    return labels, images


def _shown(value: Any) -> str:
    """Describes a value for an error message, by its type and not its contents."""
    value = unpickle.plain(value)
    if isinstance(value, np.ndarray):
        return f"{value.dtype} {list(value.shape)}"
    return type(value).__name__

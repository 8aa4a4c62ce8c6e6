"""CIFAR-10 and CIFAR-100 as their authors publish them: python or binary, packed or unpacked."""

import contextlib
import itertools
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from jaxdata.data import saved
from jaxdata.data.source import Source, noted
from jaxdata.errors import DataError
from jaxdata.formats import tars
from jaxdata.formats.discovery import sniff
from jaxdata.formats.discovery.split_names import choose_split
from jaxdata.formats.protocol import Format
from jaxdata.formats.readers import unpickle
from jaxdata.io.tree import Node
from jaxdata.store import cache
from jaxdata.store.writer import Writer

_PIXELS = 3 * 32 * 32


class _Variant(NamedTuple):
    """The file names of one edition of CIFAR, and the labels that each of its rows has."""

    train: tuple[str, ...]
    test: str
    names: str
    labels: tuple[str, ...]  # In the order of a binary record.


_BATCHES = tuple(f"data_batch_{n}" for n in range(1, 6))
_VARIANTS = (
    _Variant(_BATCHES, "test_batch", "batches.meta", ("label",)),
    _Variant(tuple(f"{b}.bin" for b in _BATCHES), "test_batch.bin", "batches.meta.txt", ("label",)),
    _Variant(("train",), "test", "meta", ("coarse_label", "label")),
    _Variant(("train.bin",), "test.bin", "fine_label_names.txt", ("coarse_label", "label")),
)
_DATA = {name for variant in _VARIANTS for name in (*variant.train, variant.test)}
_WANTED = _DATA | {variant.names for variant in _VARIANTS}


def recognises(path: Path) -> bool:
    if tars.is_tar(Node.of(path)):
        members = itertools.islice(tars.members(Node.of(path)), 16)
        first = (PurePosixPath(member.name).name for member in members)
        with contextlib.suppress(tars.CutOffError):  # The format that takes it reports that.
            return any(name in _DATA for name in first)
        return False
    return _folder(path) is not None or _is_lone_batch(path)


def load(path: Path, split: str | None) -> Source:
    if _is_lone_batch(path):
        raise DataError(
            f"{path} is one batch of CIFAR. Load its folder, {path.parent}, and choose with split=."
        )
    split = choose_split(path, split, ("train", "test"))
    folder = _folder(path)
    inputs = [file for file in sniff.visible(folder) if file.name in _WANTED] if folder else [path]

    def build(out: Writer) -> None:
        if folder:
            files = {file.name: unpickle.read_limited(file) for file in inputs}
        else:
            found = ((PurePosixPath(m.name).name, m) for m in tars.members(Node.of(path)))
            files = {name: member.read() for name, member in found if name in _WANTED}
        _convert(path, files, split, out)

    names = [file.name for file in inputs] if folder else None
    key = [cache.identity(inputs), names, split]
    return noted(saved.cached_source("cifar", str(path), key, build), split=split)


def _is_lone_batch(path: Path) -> bool:
    # Any file could be called "train" or "test", so CIFAR-100's count only beside its class names.
    known = (v for v in _VARIANTS if path.name in (*v.train, v.test))
    return path.is_file() and any(
        "batch" in path.name or path.with_name(v.names).exists() for v in known
    )


def _folder(path: Path, depth: int = 2) -> Path | None:
    """Finds the folder with the batches, which is `path` or the only CIFAR folder within it."""
    if not path.is_dir():
        return None
    if any((path / name).is_file() for name in _DATA):
        return path
    inner = [p for p in path.glob("[cC][iI][fF][aA][rR]*") if p.is_dir()] if depth else []
    return _folder(inner[0], depth - 1) if len(inner) == 1 else None


def _convert(path: Path, files: dict[str, bytes], split: str, out: Writer) -> None:
    variant = next(v for v in _VARIANTS if files.keys() & {*v.train, v.test})
    binary = variant.test.endswith(".bin")
    if variant.names in files:
        saved.describe(out, _class_names(f"{path}: {variant.names}", files[variant.names], binary))
    for file in variant.train if split == "train" else (variant.test,):
        name = f"{path}: {file}"
        if file not in files:
            raise DataError(f"{name} is missing; found {sorted(files)}. Fetch the archive again.")
        pixels, labels = (_binary if binary else _python)(name, files[file], variant.labels)
        image = pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        saved.append_fields(out, name, {"image": image, **dict(reversed(labels.items()))})


def _binary(name: str, data: bytes, labels: tuple[str, ...]) -> tuple[np.ndarray, dict[str, Any]]:
    width = len(labels) + _PIXELS
    if len(data) % width:
        raise DataError(
            f"{name} is cut off: {len(data)} bytes are not whole records of {width}. "
            "Fetch it again."
        )
    rows = np.frombuffer(data, np.uint8).reshape(-1, width)
    return rows[:, len(labels) :], {field: rows[:, place] for place, field in enumerate(labels)}


def _python(name: str, data: bytes, labels: tuple[str, ...]) -> tuple[np.ndarray, dict[str, Any]]:
    batch = _dictionary(name, data)
    keys = {
        "label": "fine_labels" if len(labels) > 1 else "labels",
        "coarse_label": "coarse_labels",
    }
    for key in ("data", *(keys[field] for field in labels)):
        if key not in batch:
            raise DataError(f"{name} has no key {key!r}; it has {list(batch)}. Fetch it again.")
    pixels = batch["data"]
    if not isinstance(pixels, np.ndarray) or pixels.shape[1:] != (_PIXELS,):
        found = getattr(pixels, "shape", type(pixels).__name__)
        raise DataError(f"{name}: 'data' must be [N, {_PIXELS}], found {found}. Fetch it again.")
    return pixels, {field: unpickle.integers(name, batch[keys[field]]) for field in labels}


def _class_names(name: str, data: bytes, binary: bool) -> list[str] | None:
    if binary:
        return unpickle.text(data).split()
    meta = _dictionary(name, data)
    names = meta.get("label_names", meta.get("fine_label_names"))
    return [unpickle.text(item) for item in names] if isinstance(names, list) else None


def _dictionary(name: str, data: bytes) -> dict[str, Any]:
    content = unpickle.unpickle(name, data)
    if not isinstance(content, dict):
        raise DataError(f"{name} holds a {type(content).__name__}, not a dict. Fetch it again.")
    return {unpickle.text(key): unpickle.plain(value) for key, value in content.items()}


FORMAT = Format("cifar", recognises, load, rank=30)

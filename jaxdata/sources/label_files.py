"""The label files of ImageNet's flat validation folder, told apart by their content."""

import importlib
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxdata.errors import DataError
from jaxdata.sources import sniff

MAX_BYTES = 256 << 20
_NUMBERED = re.compile(r"ILSVRC\d+_val_(\d+)")


def read_classes(path: Path) -> list[str]:
    """The first word of each line, as in `LOC_synset_mapping.txt`."""
    return [words[0] for _, words in _lines(path)]


def read_labels(
    path: Path, files: Sequence[str], classes: list[str]
) -> tuple[np.ndarray, list[str]]:
    """Each file's label, and the class names: `classes`, or those in the file, sorted."""
    lines = _lines(path)
    stems = [Path(file).stem for file in files]
    if lines[0][1][:2] == ["ImageId", "PredictionString"]:
        lines = [(number, words[:2]) for number, words in lines[1:]]
    width = len(lines[0][1]) if lines else 0
    for number, words in lines:
        if len(words) != width or width > 2:
            raise DataError(
                f"{path}, line {number}: found {words}. Every line must hold a class, or every "
                "line a file name and a class."
            )
    values = [words[-1] for _, words in lines]
    if width == 1:
        values = _devkit_synsets(path, values) if all(map(str.isdecimal, values)) else values
        places = _places_by_order(path, stems, len(values))
    else:
        places = _places_by_name(path, stems, [words[0] for _, words in lines])
    if all(map(str.isdecimal, values)) and not set(values) <= set(classes):
        numbers = {value: int(value) for value in values if int(value) < (len(classes) or 2**31)}
    else:
        classes = classes or sorted(set(values))
        numbers = {name: number for number, name in enumerate(classes)}
    for place in places:
        if values[place] not in numbers:
            raise DataError(
                f"{path}, line {lines[place][0]}: {values[place]!r} is none of the {len(classes)} "
                "classes. Give the full list with classes=."
            )
    return np.array([numbers[values[place]] for place in places], np.int32), classes


def _lines(path: Path) -> list[tuple[int, list[str]]]:
    if sniff.existing(path).stat().st_size > MAX_BYTES:
        raise DataError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB for a label file.")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    split = (re.findall(r"[^\s,;\"]+", line) for line in text.splitlines())
    lines = [(number, words) for number, words in enumerate(split, 1) if words]
    if not lines:
        raise DataError(f"{path} is empty. Give a file with one label on each line.")
    return lines


def _places_by_order(path: Path, stems: list[str], count: int) -> list[int]:
    """ImageNet's names hold their line numbers, so a part of the folder works too."""
    numbers = [int(match[1]) - 1 for match in map(_NUMBERED.fullmatch, stems) if match]
    if len(numbers) == len(stems) and 0 <= min(numbers) <= max(numbers) < count:
        return numbers
    if count != len(stems):
        raise DataError(
            f"{path} has {count} labels for {len(stems)} images. Give one for each image, in the "
            "order of their names, or put the file name before each label."
        )
    return list(range(count))


def _places_by_name(path: Path, stems: list[str], names: list[str]) -> list[int]:
    places = {Path(name).stem: place for place, name in enumerate(names)}
    if len(places) < len(names) or len(set(stems)) < len(stems):
        raise DataError(f"{path} or its folder has one file name twice. Make the names distinct.")
    if missing := [stem for stem in stems if stem not in places]:
        raise DataError(f"{path} has no label for {missing[0]}. Add a line for each image.")
    return [places[stem] for stem in stems]


def _devkit_synsets(path: Path, ids: list[str]) -> list[str]:
    meta = path.with_name("meta.mat")
    if not meta.is_file():
        raise DataError(
            f"{path} holds bare numbers. In ImageNet's devkit those are not the usual class "
            f"numbers, and need {meta} beside them. "
            "For class numbers, put the file name before each."
        )
    scipy_io = importlib.import_module("scipy.io")
    try:
        rows = scipy_io.loadmat(meta, squeeze_me=True)["synsets"]
        synsets = {int(row[0]): str(row[1]) for row in rows}
        return [synsets[int(number)] for number in ids]
    except (
        KeyError,
        ValueError,
        TypeError,
        IndexError,
        OSError,
        scipy_io.matlab.MatReadError,
    ) as error:
        raise DataError(
            f"{meta} does not explain {path} ({error!r}). Unpack the devkit again."
        ) from None

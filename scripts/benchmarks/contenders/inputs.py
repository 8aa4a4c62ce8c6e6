"""Benchmark data of realistic size, made from a few real images."""

import itertools
import shutil
import zipfile
from pathlib import Path

import numpy as np

import jaxdata as jd


def tiled_npz(source: jd.Source, rows: int, path: Path) -> str:
    """Writes the source over and over, up to `rows` separate rows, as `np.savez` would."""
    data = source.select("image", "label")[:]
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in data.items():
            header = {
                "descr": array.dtype.str,
                "fortran_order": False,
                "shape": (rows, *array.shape[1:]),
            }
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array_header_1_0(file, header)
                for done in range(0, rows, len(array)):
                    file.write(array[: rows - done].tobytes())
    return str(path)


def tiled_folder(folder: Path, files: int, path: Path) -> str:
    """Copies the JPEGs of class folders over and over, up to `files` separate files."""
    originals = sorted(f for f in folder.glob("*/*") if f.suffix.lower() in (".jpg", ".jpeg"))
    if not originals:
        raise ValueError(f"{folder} has no class folders with JPEG files in them.")
    for number, original in zip(range(files), itertools.cycle(originals), strict=False):
        (path / original.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original, path / original.parent.name / f"{number}.jpg")
    return str(path)


def warm(folder: Path) -> None:
    """Brings every file into the page cache, so that no contender is timed on the disk."""
    buffer = bytearray(16 << 20)
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass

"""Benchmark data of realistic size, made from a few real images."""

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

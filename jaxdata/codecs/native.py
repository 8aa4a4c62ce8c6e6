"""Loads the library that `setup.py` builds from this folder's C files. Its calls free the GIL."""

import ctypes
import functools
import importlib
from pathlib import Path

# The C functions that our libraries borrow, by the extension module that exports them.
_BORROWED = {
    "isal.igzip_lib": ("isal_inflate_init", "isal_inflate", "isal_adler32", "crc32_gzip_refl"),
    "PIL._webp": ("WebPDecode", "WebPInitDecoderConfigInternal"),
}


@functools.cache
def library() -> ctypes.CDLL:
    """Loads the functions of `small_pngs.c`, `shrink.c` and the kernels' `checksums.c`."""
    if not (path := Path(__file__).with_name("libimages.so")).exists():
        raise ImportError(f"{path} is not built. In a clone of jaxdata, run: pip install -e .")
    found = link(ctypes.CDLL(str(path)))
    count, side, address = ctypes.c_int64, ctypes.c_int, ctypes.c_void_p
    found.read_files.argtypes = [count, address, count, address, address]
    found.decode_pngs.argtypes = [count, *[address] * 4]
    found.shrink_and_pad.argtypes = [address, side, side, address, *[side] * 4]
    found.read_files.restype = found.decode_pngs.restype = None
    found.jaxdata_row_checksums.argtypes = [address, count, count, count, address]
    found.jaxdata_row_checksums.restype = None
    found.png_is_complete.argtypes = [address, count]
    found.shrink_and_pad.restype = found.png_is_complete.restype = ctypes.c_bool
    return found


def link(ours: ctypes.CDLL) -> ctypes.CDLL:
    """Points each `jaxdata_NAME` that one of our libraries has at the borrowed function NAME."""
    for module, names in _BORROWED.items():
        try:
            theirs = ctypes.CDLL(importlib.import_module(module).__file__)
            for name in (name for name in names if hasattr(ours, f"jaxdata_{name}")):
                address = ctypes.cast(getattr(theirs, name), ctypes.c_void_p).value
                ctypes.c_void_p.in_dll(ours, f"jaxdata_{name}").value = address
        except (ImportError, AttributeError):
            if module != "PIL._webp":  # That one is missed only when a WebP is to be decoded.
                raise
    return ours

"""Writes array files, and follows the advice in the errors about them."""

import io
import json
import re
import zipfile

import numpy as np
import pytest

import jaxdata as jd

_OPTION = r"\w+=(?:\[[^\]]*\](?: \* \d+)?|'[^']*'|\w+)"
_SAFETENSORS_TYPES = {"bfloat16": "BF16", "bool": "BOOL", "float8_e4m3fn": "F8_E4M3"}


def advised(spec, problem, **options):
    """Loads data that must be refused, and returns what each suggestion in the error loads.

    A suggestion is a whole call on a line of its own, or else some options to pass.
    """
    with pytest.raises(jd.DataError, match=problem) as refused:
        jd.load(spec, **options)
    message = str(refused.value)
    if calls := re.findall(r"^ +(jd\.load\(.*\))$", message, re.MULTILINE):
        return [eval(call, {"jd": jd}) for call in calls]
    fixes = re.findall(rf"(?:[Pp]ass|, or|first,) ({_OPTION}(?:, {_OPTION})*)", message)
    assert fixes, message
    return [jd.load(spec, **options | eval(f"dict({fix})")) for fix in fixes]


def safetensors_bytes(**tensors):
    """The file as the format's specification lays it out."""
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for key, values in tensors.items():
        array = np.asarray(values)
        kind = f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        header[key] = {
            "dtype": _SAFETENSORS_TYPES.get(array.dtype.name, kind),
            "shape": array.shape,
            "data_offsets": [len(data), len(data) + array.nbytes],
        }
        data += array.tobytes()
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def file_bytes(name, content):
    """An array, a dict of arrays or a JSON value, as the file of this name holds it."""
    out = io.BytesIO()
    if name.endswith(".safetensors"):
        return safetensors_bytes(**content)
    if name.endswith(".npz"):
        np.savez(out, **content)
    elif name.endswith(".npy"):
        np.save(out, content)
    else:
        out.write((json.dumps(content) if name.endswith(".json") else content).encode())
    return out.getvalue()


def write_tree(path, files, compression=zipfile.ZIP_STORED):
    """Writes files by their relative names into a folder, or into a zip if `path` is named so."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", compression) as archive:
            for name, content in files.items():
                archive.writestr(name, file_bytes(name, content))
        return path
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(file_bytes(name, content))
    return path

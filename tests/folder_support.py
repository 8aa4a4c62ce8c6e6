"""Trees of flat images whose grey value is their true class, and the calls that messages give."""

import re
import zipfile

import numpy as np
import pytest
from image_support import encode

import jaxdata as jd
from jaxdata import errors


def put(root, files):
    """Writes each file: a number as a PNG of that grey value, and else the text or bytes."""
    for name, content in files.items():
        if isinstance(content, int):
            content = encode(np.full((4, 4, 3), content, np.uint8), "PNG")
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def zipped(folder):
    with zipfile.ZipFile(folder.with_suffix(".zip"), "w") as archive:
        for file in sorted(folder.rglob("*"), reverse=True):
            archive.write(file, file.relative_to(folder))
    return folder.with_suffix(".zip")


def pets(*folders):
    return {f"{f}/{name}/{f[-1]}.png": n for f in folders for n, name in enumerate(["cat", "dog"])}


def greys(source):
    return source["image"][:, 0, 0, 0].tolist()


def summary(source):
    """The grey value of each row, paired with its label if it has one."""
    labels = source["label"].tolist() if "label" in source.spec else None
    return list(zip(greys(source), labels, strict=True)) if labels else greys(source)


def assert_true_labels(source, expected):
    assert greys(source) == source["label"].tolist() == expected


def heard(caplog, load):
    """Returns what `load` returns, and its warnings."""
    errors.warn_once.cache_clear()
    caplog.clear()
    result = load()
    return result, list(caplog.messages)


def quiet_load(caplog, *spec, **options):
    source, warnings = heard(caplog, lambda: jd.load(*spec, **options))
    assert warnings == [], warnings
    return source


def suggested(caplog, message):
    """Runs the calls in a message, none of which may give a warning, and returns their sources."""
    calls = re.findall(r"^    (jd\.load\(.*\))$", message, re.MULTILINE)
    results = [heard(caplog, lambda call=call: eval(call, {"jd": jd})) for call in calls]
    assert [warnings for _, warnings in results] == [[]] * len(calls), results
    return [source for source, _ in results]


def refused(caplog, match, *spec, **options):
    """Returns the sources of the calls that the load's error suggests."""
    with pytest.raises(jd.DataError, match=match) as error:
        jd.load(*spec, **options)
    return suggested(caplog, str(error.value))

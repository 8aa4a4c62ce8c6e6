"""Follows the advice of errors that name options within a sentence."""

import re

import pytest

import jaxdata as jd

_OPTION = r"\w+=(?:\[.*?\]|'[^']*'|-?\d+|True|False)"


def advised(match, *spec, **options):
    """Returns the source that each group of options in the load's error gives."""
    with pytest.raises(jd.DataError, match=match) as error:
        jd.load(*spec, **options)
    groups = re.findall(rf"{_OPTION}(?:, {_OPTION})*", str(error.value))
    return [jd.load(*spec, **options | eval(f"dict({group})")) for group in groups]

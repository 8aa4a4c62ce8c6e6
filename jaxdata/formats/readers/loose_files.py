"""Temporary."""

from jaxdata.formats.files import stamp_of  # noqa: F401

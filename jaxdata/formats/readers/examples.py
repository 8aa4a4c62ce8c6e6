"""Temporary."""

from jaxdata.formats.indexing import *  # noqa: F403

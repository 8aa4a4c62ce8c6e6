"""Separates what a URL names from the secrets that it may carry."""

import re
from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import fsspec

from jaxdata.errors import DataError

_SCHEME = r"[a-zA-Z][\w+.-]+://"
_LOGIN = re.compile(r"(?<=://)[^/?]*@")
# The query parameters with which S3, GCS and CloudFront sign a URL, and those of Azure.
_SIGNING = re.compile(
    r"x-(amz|goog)-.*|signature|sig|expires|policy|key-pair-id|awsaccesskeyid|googleaccessid",
    re.IGNORECASE,
)
_AZURE_SIGNING = re.compile(r"s(v|s|rt?|pr?|t|e|ip?|k(oid|tid|t|e|s|v))")
_SCRIPT_SUFFIXES = ("", ".php", ".asp", ".aspx", ".cgi", ".jsp")


def is_url(spec: object) -> bool:
    """Whether `spec` is a string that starts with a scheme, such as `gs://`."""
    return isinstance(spec, str) and bool(re.match(_SCHEME, spec))


def is_web(url: str) -> bool:
    """Whether `url` is an HTTP or HTTPS one."""
    return url.lower().startswith(("http://", "https://"))


def checked_options(storage_options: object) -> Mapping[str, Any]:
    """`storage_options` as a mapping. The error leaves out the value, which may be a secret."""
    if not isinstance(storage_options, Mapping | None):
        raise TypeError(f"storage_options must be a dict, found {type(storage_options).__name__}.")
    return storage_options or {}


def shown(text: str) -> str:
    """`text`, with the login and the query taken out of any URL in it."""
    # Outside the web, a question mark is a wildcard unless a parameter follows it.
    query = r"(?i)(https?://[^?\n]*)\?\S*|(://[^?\n]*)\?[\w-]+=\S*"
    return re.sub(query, lambda found: found[1] or found[2], _LOGIN.sub("", text))


def address(url: str) -> str:
    """The part of `url` that stays the same when it is signed again.

    It keeps unknown parameters, since `?id=1` and `?id=2` are different files. One of them may
    be a secret, so the result is only ever hashed.
    """
    # A user's name stays, since it can choose the data: in abfs:// it is the container.
    url = re.sub(r"(?<=://)([^/?:@]*):[^/?]*@", r"\1@", url)
    if not is_web(url):
        return url.rstrip("/")
    try:
        parts = urlsplit(url)
    except ValueError:
        raise DataError(f"{shown(url)} is no valid URL. Check its host.") from None
    query = parse_qsl(parts.query, keep_blank_values=True)
    azure = "sig" in dict(query)
    # After a file's name a token grants access. After a script's, it may choose the file.
    named = PurePosixPath(parts.path).suffix.lower() not in _SCRIPT_SUFFIXES
    kept = [
        (name, value)
        for name, value in query
        if not _SIGNING.fullmatch(name)
        and not (azure and _AZURE_SIGNING.fullmatch(name))
        and not (named and name.lower() in ("token", "access_token"))
    ]
    return parts._replace(query=urlencode(kept), fragment="").geturl()


def scrubbed(text: str, url: str, options: Mapping[str, Any]) -> str:
    """A library's message, without the secrets of `url` or any value of `options`."""
    logins = [part for login in _LOGIN.findall(url) for part in login[:-1].split(":", 1)]
    secrets = [*logins, *map(unquote, logins), url.partition("?")[2], *_strings(options)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) > 3:  # Shorter ones would match parts of ordinary words.
            text = text.replace(secret, "***")
    return shown(text)


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(item)


def refuse_mangled(path: str) -> None:
    """Refuses a URL that went through `pathlib`, which would become a local folder named `s3:`."""
    scheme = re.match(r"([a-z][\w+.-]+):/(?!/)", path)
    if scheme and scheme[1] in fsspec.available_protocols():
        raise DataError(
            f"The path that starts with {scheme[0]!r} looks like a URL that lost a slash in "
            "pathlib.Path. Give the URL as a string."
        )

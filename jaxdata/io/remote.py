"""Gives local copies of what URLs name. docs/cache.md describes the behaviour."""

import contextlib
import contextvars
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxdata.io import clients, urls
from jaxdata.io.clients import Client, Match, RemoteFile, UnreachableError
from jaxdata.io.download import Downloads
from jaxdata.io.mirror import Mirror
from jaxdata.parallel import batched
from jaxdata.store import cache, origins

LISTING = "listing.json"

Unneeded = Callable[[Collection[str]], Collection[str]]
"""Picks, from the relative paths of a folder's files, those that need not be fetched."""

# These name one version for good: of an object in S3 or GCS, or of a file at a Git commit.
_PINNED = re.compile(r"[?&](versionId|generation)=(?!null|&|$)|(@|/resolve/|/raw/)[0-9a-f]{40}/")


class _Call(NamedTuple):
    """The settings of one load, and what it has staged so far."""

    options: Mapping[str, Any]
    is_pinned: bool
    versions: list[str]
    copies: dict[Path, str]


_calls: contextvars.ContextVar[_Call] = contextvars.ContextVar("call")


class _Plan(NamedTuple):
    server: Client
    matches: list[Match]
    mirrors: list[Mirror]


@contextlib.contextmanager
def configured(storage_options: Mapping[str, Any] | None, pinned: bool = False) -> Iterator[None]:
    """Applies `storage_options` to every URL within the block, such as that of a label file.

    With `pinned`, the caller checks the version that it gets, so a copy can serve without a server.
    """
    token = _calls.set(_Call(urls.checked_options(storage_options), pinned, [], {}))
    try:
        yield
    finally:
        _calls.reset(token)


def _call() -> _Call:
    return _calls.get(_Call({}, False, [], {}))


def options() -> dict[str, Any]:
    """The `storage_options` of the enclosing `configured` block."""
    return dict(_call().options)


def versions() -> list[str]:
    """The server's version of everything that the enclosing `configured` block has staged."""
    return list(_call().versions)


def note_versions(listings: Iterable[Mapping[str, RemoteFile]]) -> None:
    """Adds the files of some folders to `versions`."""
    _call().versions.extend(map(cache.digest, listings))


def url_of(path: Path) -> str | None:
    """For messages: the URL of a path that the enclosing `configured` block staged."""
    copies = _call().copies
    for place in (path, *path.parents) if copies else ():
        if url := copies.get(place):
            return "/".join([url.rstrip("/"), *path.relative_to(place).parts])
    return None


def stage(locations: Iterable[str], unneeded: Unneeded = lambda names: ()) -> list[Path]:
    """Local copies of the files, folders or globs at some URLs. Only what is new is fetched."""
    settings, is_pinned = options(), _call().is_pinned

    def plan_of(url: str) -> _Plan:
        return _plan(
            clients.client_for(url, settings), unneeded, is_pinned or bool(_PINNED.search(url))
        )

    named: list[str] = []
    plans: list[_Plan] = []
    # A range can name millions of URLs, so they are taken in groups up to the first wrong one.
    for some in batched(locations, 4 * clients.THREADS):
        plans += clients.each(plan_of, some, clients.client_for(some[0], settings).threads)
        named += some
    with contextlib.suppress(clients.ChangedError):
        return _carry_out(plans)
    return _carry_out(list(map(plan_of, named)))


def stage_once(url: str) -> Path:
    """`stage` for one file that never changes, so that later runs do not ask the server."""
    plan = _last_plan(clients.client_for(url, {}), lambda names: ())
    (file,) = _carry_out([plan]) if plan else stage([url])
    return file


def _plan(server: Client, unneeded: Unneeded, is_pinned: bool) -> _Plan:
    """What the server has now or, where that cannot matter, what it had when it was copied."""
    if os.environ.get("JAXDATA_OFFLINE") == "1" and (plan := _last_plan(server, unneeded)):
        return plan
    # With a copy to fall back on, a job should not wait long for the server.
    can_fall_back = is_pinned and _listing_file(server).exists()
    try:
        matches = server.look(can_fall_back)
    except UnreachableError as error:
        if not (plan := _last_plan(server, unneeded)):
            raise
        if is_pinned:
            return plan
        raise UnreachableError(
            f"{error} The cache has a copy, which may be out of date. To load it as it is, set "
            "the environment variable JAXDATA_OFFLINE=1."
        ) from None
    return _Plan(server, matches, [Mirror(server, m, unneeded(m.files)) for m in matches])


def _last_plan(server: Client, unneeded: Unneeded) -> _Plan | None:
    """The plan from the server's last listing, if the cache has every file that it needs."""
    try:
        matches = [
            Match(path, key, {name: RemoteFile(*file) for name, file in files.items()})
            for path, key, files in json.loads(_listing_file(server).read_bytes())
        ]
    except (OSError, ValueError, TypeError, AttributeError):
        return None
    mirrors = [Mirror(server, match, unneeded(match.files)) for match in matches]
    return None if any(mirror.missing for mirror in mirrors) else _Plan(server, matches, mirrors)


def _carry_out(plans: list[_Plan]) -> list[Path]:
    mirrors = [mirror for plan in plans for mirror in plan.mirrors]
    name = plans[0].server.name + (f" and {len(plans) - 1} more" if len(plans) > 1 else "")
    if size := sum(mirror.missing_bytes() for mirror in mirrors):
        fix = " Or stream it: jd.load(url, cache_bytes=N) keeps at most N bytes on the disk."
        cache.require_disk(name, size, "needs", fix)
    # A folder fetches several of its own files at a time, so folders take turns.
    lone = all(len(mirror.missing) <= 1 for mirror in mirrors)
    threads = min(plan.server.threads for plan in plans) if lone else 1
    with contextlib.closing(Downloads(name, size)) as downloads:
        clients.each(lambda mirror: mirror.update(downloads), mirrors, threads, downloads.failed)
    for plan in plans:
        _keep_listing(plan)
        if len(plan.mirrors) == 1 and "*" not in plan.server.name:
            _call().copies[plan.mirrors[0].path] = plan.server.name
        else:
            scheme = plan.server.name.partition("://")[0]
            for mirror, match in zip(plan.mirrors, plan.matches, strict=True):
                _call().copies[mirror.path] = f"{scheme}://{match.path.lstrip('/')}"
        note_versions(match.files for match in plan.matches)
    return [mirror.path for mirror in mirrors]


def _keep_listing(plan: _Plan) -> None:
    file = _listing_file(plan.server)
    with contextlib.suppress(OSError):
        file.parent.mkdir(exist_ok=True)
    origins.write_if_possible(file, json.dumps([[m.path, m.key, m.files] for m in plan.matches]))
    with origins.reading(plan.server.name, [mirror.path for mirror in plan.mirrors]):
        origins.record(file.parent)


def _listing_file(server: Client) -> Path:
    return cache.root() / f"url-{server.key}" / LISTING

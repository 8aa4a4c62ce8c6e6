"""What one load knows of the files on one server or in one bucket.

Each question goes to the server once, so a load sees one state of the data. A load that downloads
keeps the answers in the cache, where they serve a later one that has to do without the server.
"""

import collections
import contextlib
import itertools
import json
import posixpath
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from jaxdata.errors import MissingFileError
from jaxdata.io import disk
from jaxdata.io.clients import Client, DeniedError, RemoteFile
from jaxdata.io.copies import Copies
from jaxdata.io.requests import UnreachableError

ANSWERS = "answers"
# These name one version for good: of an object in S3 or GCS, or of a file at a Git commit.
_FIXED = re.compile(r"[?&](versionId|generation)=(?!null|&|$)|(@|/resolve/|/raw/)[0-9a-f]{40}(/|$)")


class Site:
    """The files of a server, by their paths there. Any thread may ask about them.

    Attributes:
        name: The first URL that the load asked for, as it may be shown.
        key: A digest of the server and the bucket.
        copies: Where the copies of its files are.
        files: Every file that is known so far.
        folders: The names that are known so far in each folder.
        refusals: Why the server would not tell of a path.
        listings: All files below some folders, by their relative paths.
        has_md5_tags: Whether an ETag that looks like an MD5 is one, as far as is known.
        failure: The last failure of a request, which whoever caught it may have misread.
    """

    def __init__(
        self, name: str, key: str, copies: Copies, *, keeps: bool, offline: bool, checked: bool
    ) -> None:
        """A site that `keeps` its answers has them beside its copies.

        When `offline`, kept answers are taken as they are. If the caller has the version that it
        gets `checked`, they are also taken when the server cannot be reached.
        """
        self.name, self.key, self.copies = name, key, copies
        self._keeps, self._is_offline, self._is_checked = keeps, offline, checked
        self.files: dict[str, RemoteFile] = {}
        self.folders: dict[str, set[str]] = collections.defaultdict(set)
        self.refusals: dict[str, MissingFileError] = {}
        self.listings: dict[str, dict[str, RemoteFile]] = {}
        self.has_md5_tags = True
        self.failure: MissingFileError | None = None
        self._complete: set[str] = set()
        self._answers: dict[tuple[str, ...], Any] = {}
        self._locks: dict[tuple[str, ...], threading.Lock] = {}

    def file(self, client: Client, path: str) -> RemoteFile | None:
        """What the server says of a file, or None if there is none."""
        if path not in self.files and not self._is_settled(path, posixpath.dirname(path)):
            found = self._stat(client, path)
            is_guess = not client.lists and path != client.path.rstrip("/")
            # Some web servers answer any path with a page, even one that no data set has.
            if found and not (is_guess and self._stat(client, f"{path}.jaxdata-absent")):
                self._add(path, RemoteFile(*found))
        return None if path in self.folders else self.files.get(path)

    def children(self, client: Client, path: str) -> set[str] | None:
        """The names in a folder, or None if there is none. Of a web server, only known ones."""
        if client.lists and path not in self.files and not self._is_settled(path, path):
            for name, found in self._listed(client, "children", path, client.children).items():
                self._add(posixpath.join(path, name), found and RemoteFile(*found))
            self._complete.add(path)
        return self.folders.get(path)

    def below(self, client: Client, path: str) -> dict[str, RemoteFile]:
        """The files in a folder and in those below it, by their relative paths."""
        is_known = any(folder in self.listings for folder in _upwards(path))
        if client.lists and not is_known:
            found = self._listed(client, "below", path, client.files_below)
            listing = {name: RemoteFile(*file) for name, file in found.items()}
            for name, file in listing.items():
                self._add(posixpath.join(path, name), file)
            self.listings[path] = listing
        if path in self.listings:
            return self.listings[path]
        start = posixpath.join(path, "")
        return {
            x.removeprefix(start): f for x, f in list(self.files.items()) if x.startswith(start)
        }

    def answer(self, client: Client, question: tuple[str, ...], ask: Callable[[], Any]) -> Any:
        """The result of `ask`, which is JSON-safe. It is called once for each question."""
        with self._locks.setdefault(question, threading.Lock()), self.noting_failure():
            if question not in self._answers:
                self._answers[question] = self._asked(client, question, ask)
            return self._answers[question]

    @contextlib.contextmanager
    def noting_failure(self) -> Iterator[None]:
        """Remembers the failure of a request within the block."""
        try:
            yield
        except MissingFileError as error:
            self.failure = error
            raise

    def keep_answers(self) -> None:
        """Writes the answers to the cache, once a load has all the copies that they speak of."""
        for question, answer in self._answers.items() if self._keeps else ():
            disk.write_if_possible(self._kept(question), json.dumps(answer))

    def _asked(self, client: Client, question: tuple[str, ...], ask: Callable[[], Any]) -> Any:
        is_kept = self._keeps and self._kept(question).exists()
        if is_kept and self._is_offline:
            with contextlib.suppress(OSError, ValueError):
                return json.loads(self._kept(question).read_bytes())
        may_fall_back = is_kept and (self._is_checked or bool(_FIXED.search(client.url)))
        try:
            with client.hurried(may_fall_back):
                return ask()
        except UnreachableError as error:
            if not is_kept or self._is_offline:
                raise
            if not may_fall_back:
                raise UnreachableError(
                    f"{error} The cache has a copy, which may be out of date. To load it as it is, "
                    "set the environment variable JAXDATA_OFFLINE=1."
                ) from None
        self._is_offline = True
        return self._asked(client, question, ask)

    def _kept(self, question: tuple[str, ...]) -> Path:
        return self.copies.entry / ANSWERS / f"{disk.digest(*question)}.json"

    def _stat(self, client: Client, path: str) -> Any:
        def ask() -> RemoteFile | None:
            # Servers often deny a path, so as not to tell that nothing is there.
            with self._noting_refusal(path):
                return client.stat(client.spelled(path))
            return None

        return self.answer(client, ("file", path), ask)

    def _listed(self, client: Client, kind: str, path: str, list_: Callable[[str], Any]) -> Any:
        def ask() -> Any:
            with self._noting_refusal(path):
                return list_(path)
            # Credentials that have shown some files may rightly be denied the folders around them.
            if isinstance(self.refusals[path], DeniedError) and not self.files:
                raise self.refusals[path]
            return {}

        return self.answer(client, (kind, path), ask)

    @contextlib.contextmanager
    def _noting_refusal(self, path: str) -> Iterator[None]:
        try:
            yield
            self.refusals.pop(path, None)
        except UnreachableError:
            raise
        except MissingFileError as error:
            self.refusals[path] = error

    def _is_settled(self, path: str, folder: str) -> bool:
        """Whether earlier answers tell all that `folder` could say of `path`, which is in it."""
        if folder in self._complete or (path != folder and path in self.folders):
            return True
        for step, above in itertools.pairwise(_upwards(path)):
            is_file = above in self.files and above not in self.folders
            is_absent = above in self._complete and step not in self.folders
            if is_file or is_absent or above in self.listings:
                return True
        return path in self.listings

    def _add(self, path: str, file: RemoteFile | None) -> None:
        """Notes a file or a folder, and the folders above it."""
        if file:
            self.files[path] = file
        else:
            self.folders.setdefault(path, set())
        while (folder := posixpath.dirname(path)) not in ("", path):
            is_known = folder in self.folders
            self.folders[folder].add(posixpath.basename(path))
            if is_known:
                break
            path = folder


def _upwards(path: str) -> list[str]:
    """A path, and then the folders above it."""
    folder = posixpath.dirname(path)
    return [path] if folder in ("", path) else [path, *_upwards(folder)]

"""Adds rows to a data set in a bucket, while readers and the writers of other parts are at work."""

import contextlib
import random
import secrets
import shutil
import time
from collections.abc import Callable, Iterator

from jaxdata.errors import DataError, MissingFileError
from jaxdata.io.clients import Client, each
from jaxdata.io.copies import DATA
from jaxdata.store import appending, cache, commits, manifest, origins, publish
from jaxdata.store.commits import LOG, Commit
from jaxdata.store.manifest import MANIFEST, PARTS, Manifest

# Rows that await a flush are uploaded early once they take this much of the local disk.
STAGED_BYTES = 256 << 20
_LONGEST_PAUSE_SECONDS = 2.0


class Uploader(appending.PartWriter):
    """Holds one part of the data set in `bucket`, or its own rows if `part` is None.

    Its arrays are only the rows that have not been uploaded yet, in a folder of the cache.
    """

    def __init__(self, bucket: Client, part: str | None) -> None:
        self._entry = cache.root() / f"upload-{cache.digest(bucket.key, part)}"
        super().__init__(self._entry / DATA, None)
        self.name = bucket.name.rstrip("/") + (f"/{PARTS}/{part}" if part else "")
        self._bucket, self._part = bucket, part or ""
        self._log: list[Commit] = []
        self._whole_parts: dict[str, str] = {}  # The folders of stores that no commit has to name.
        self._pending: list[str] = []  # The stores that are uploaded, and await a commit.
        self._abandoned: set[str] = set()
        self._uploaded_rows = 0
        with cache.explained():
            self.hold(self._entry)
        try:
            origins.record([self._entry], bucket.name)
            with cache.explained():
                self._start_store()
            self._reopen()
        except BaseException:
            self.close()
            raise

    @property
    def rows(self) -> int:
        return self._uploaded_rows + super().rows

    def published(self, *, own: bool) -> Iterator[tuple[str, Manifest]]:
        stores = [(c.part, f"{PARTS}/{name}/") for c in self._log for name in c.stores]
        for part, folder in [*self._whole_parts.items(), *stores]:
            if part == self._part or not own:
                yield f"{self._bucket.name}/{folder}", self._manifest(folder)

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        if sum(entry.nbytes for entry in self._arrays.values()) >= STAGED_BYTES:
            self._upload()
        with cache.explained(), super().all_or_nothing():
            yield

    def publish(self, published_rows: int, last_check: Callable[[], None]) -> None:
        self._upload()
        pause = 0.02
        while self._pending:
            last_check()
            commit = Commit(self._part, tuple(self._pending), self._uploaded_rows)
            if self._create(commits.file_name(len(self._log)), commit.as_bytes()):
                self._take([commit])
            else:
                # The pause is random, so that writers that flush together do not collide again.
                time.sleep(random.uniform(0, pause))
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
                self._take(self._new_commits())
        self._remove_abandoned()

    def close(self) -> None:
        if self.is_held:
            shutil.rmtree(self._entry, ignore_errors=True)
        super().close()

    def _reopen(self) -> None:
        """Finds the last flush, and the stores that a killed writer uploaded after it."""
        names = publish.stored_files(self._bucket, in_parts=True)
        marker = f"{LOG}/{manifest.LOCK}"
        if self._create(marker, b"") and self._create(marker, b""):
            raise DataError(
                f"{self._bucket.name} replaced an object that it was asked only to create, so "
                "writers could overwrite each other's flushes. Use a server with conditional "
                "writes, or write to a folder and upload that with jd.save(jd.load(folder), url)."
            )
        self._log = self._new_commits()
        in_parts = [name.split("/")[1:] for name in sorted(names) if name.startswith(PARTS + "/")]
        self._whole_parts = {"": ""} if MANIFEST in names else {}
        for folder, *rest in in_parts:
            if commits.part_of(folder) == self._part:
                self._abandoned.add(folder)
            elif commits.part_of(folder) is None and rest == [MANIFEST]:
                self._whole_parts[folder] = f"{PARTS}/{folder}/"
        if (folder_name := self._whole_parts.get(self._part)) is not None:
            saved = self._manifest(folder_name)
            appending.require_source(self.name, saved)
            self.meta["class_names"] = saved.meta.get("class_names")
            self.meta |= {"roles": saved.meta["roles"]} if "roles" in saved.meta else {}
            self._uploaded_rows = appending.rows_in(saved.arrays)
        for commit in self._log:
            if commit.part == self._part:
                self._uploaded_rows = commit.rows
                self._abandoned -= set(commit.stores)

    def _start_store(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self.path.mkdir()
        self.claim()
        self._arrays, self._generation = {}, secrets.token_hex(8)

    def _upload(self) -> None:
        """Moves the local rows to a new store in the bucket, where no reader looks yet."""
        if rows := super().rows:
            store = commits.store_name(self._part, self._uploaded_rows)
            self._abandoned.add(store)  # It stays so if the upload fails.
            with cache.explained():
                self._record(MANIFEST, self.meta)
            files = [entry.file for entry in self._arrays.values()]
            publish.send(self.path, [*files, MANIFEST], self._bucket, f"{PARTS}/{store}/")
            self._abandoned.remove(store)
            self._pending.append(store)
            self._uploaded_rows += rows
            self._start_store()

    def _take(self, new: list[Commit]) -> None:
        """Adds to what is known of the log. A commit whose answer was lost is recognised here."""
        for commit in new:
            if commit.part == self._part:
                if list(commit.stores) != self._pending[: len(commit.stores)]:
                    raise DataError(
                        f"Another writer has flushed to {self.name}, so this one's later rows are "
                        "not published. Give each writer a part= of its own."
                    )
                del self._pending[: len(commit.stores)]
            self._log.append(commit)

    def _new_commits(self) -> list[Commit]:
        def parsed(name: str) -> Commit:
            return Commit.parse(f"{self._bucket.name}/{name}", self._read(name))

        count = commits.count(list(self._bucket.files_below(f"{self._bucket.path}/{LOG}")))
        names = list(map(commits.file_name, range(len(self._log), count)))
        return each(parsed, names, self._bucket.threads)

    def _create(self, name: str, data: bytes) -> bool:
        return self._bucket.create(f"{self._bucket.path}/{name}", data)

    def _read(self, name: str) -> bytes:
        try:
            return self._bucket.read(f"{self._bucket.path}/{name}")
        except MissingFileError as error:
            if type(error) is not MissingFileError:
                raise
            raise MissingFileError(
                f"{self._bucket.name}/{name} is missing, so no rows can be added. Restore it, or "
                "write to another URL."
            ) from None

    def _manifest(self, folder: str) -> Manifest:
        copy = self._entry / manifest.SCRATCH
        copy.write_bytes(self._read(folder + MANIFEST))
        try:
            return manifest.read(copy)
        except DataError as error:
            name = f"{self._bucket.name}/{folder}{MANIFEST}"
            raise type(error)(str(error).replace(str(copy), name)) from None

    def _remove_abandoned(self) -> None:
        """After a commit, no earlier writer of this part can publish what it has uploaded."""
        for store in self._abandoned:
            folder = f"{self._bucket.path}/{PARTS}/{store}"
            with contextlib.suppress(DataError), self._bucket.hurried():  # They only take room.
                for name in self._bucket.files_below(folder):
                    self._bucket.delete(f"{folder}/{name}")
        self._abandoned.clear()

"""Adds rows to one part of a data set, while readers and the writers of other parts are at work.

These classes are what `jd.writer` stores its rows through, in a folder or in a bucket.
"""

import abc
import contextlib
import os
import random
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from jaxdata.errors import DataError, MissingFileError
from jaxdata.io import disk
from jaxdata.io.clients import Client, each
from jaxdata.io.copies import DATA
from jaxdata.store import array_writer, cache, logs, manifest, publish, reader
from jaxdata.store.logs import COMMIT_LOG, Commit
from jaxdata.store.manifest import JOURNAL, LOCK, MANIFEST, PART_ID, PARTS, SCRATCH, Entry, Manifest


class PartWriter(array_writer.ArrayWriter, abc.ABC):
    """Holds one part of a data set, and adds rows to it. Messages call the part `name`.

    A lock keeps out a second writer, unless it is removed or the file system's locks do not reach
    other machines. So a writer also leaves a claim: a data file that no manifest names. Whoever
    writes to the folder next begins by removing all such files, which stops this writer.
    """

    name: str
    _claim: Path | None = None

    def hold(self, folder: Path) -> None:
        """Makes and locks a folder, or raises if another writer has it."""
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / LOCK, timeout=0, thread_local=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise DataError(
                f"{self.name} is open in another writer. Give each writer a part= of its own."
            ) from None
        self._lock = lock

    def claim(self) -> None:
        """Leaves the claim, in a folder that has just been cleared of any other."""
        self._claim = self.path / array_writer.CLAIM.format(secrets.token_hex(8))
        self._claim.write_text("A writer has this folder open.\n")

    @property
    def is_held(self) -> bool:
        """Whether no other writer has opened the part since this one did."""
        return self._claim is None or self._claim.exists()

    def require_held(self) -> None:
        """Raises if another writer has opened the part since, and would share this one's files."""
        if not self.is_held:
            raise self._taken_over()
        if not os.path.exists(self._lock.lock_file):
            self.hold(Path(self._lock.lock_file).parent)

    def _taken_over(self) -> DataError:
        return DataError(
            f"{self.name} was opened by another writer, or was removed, so this writer's rows "
            "since its last flush are not published. Give each writer a part= of its own, and do "
            f"not remove {LOCK}, which is never stale."
        )

    @property
    def rows(self) -> int:
        """The rows of this part so far, flushed or not."""
        return rows_in(self._arrays)

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Keeps the appends in the block only if all of them succeed."""
        arrays = {
            name: Entry(e.file, e.dtype, e.shape.copy(), e.crc32)
            for name, e in self._arrays.items()
        }
        meta = self.meta | {"columns": dict(self.meta.get("columns", {}))}
        try:
            with array_writer.blamed(self.path):
                yield
        except BaseException:
            # The bytes that got through lie past the arrays' ends, and are written over next time.
            self._arrays, self.meta = arrays, meta
            raise

    @abc.abstractmethod
    def published(self, *, own: bool) -> Iterator[tuple[str, Manifest]]:
        """Yields the name and manifest of the stores that readers see: this part's, or all."""

    @abc.abstractmethod
    def publish(self, published_rows: int, last_check: Callable[[], None]) -> None:
        """Makes all rows so far durable and visible.

        Args:
          published_rows: How many rows readers could see before.
          last_check: Runs after every earlier flush of any part, and may raise to prevent this one.
        """

    def close(self) -> None:
        """Lets another writer have the part."""
        if self._claim:
            with contextlib.suppress(OSError):  # The next writer removes it too.
                self._claim.unlink()
        self._lock.release()


class FolderPartWriter(PartWriter):
    """Holds one part of the data set in `root`, or the folder's own rows if `part` is None."""

    def __init__(self, root: Path, part: str | None) -> None:
        super().__init__(root if part is None else root / PARTS / part, None)
        self.root, self.name = root, str(self.path)
        if (root / logs.COMMIT_LOG).is_dir():
            raise DataError(
                f"{root} is a copy of what jd.writer wrote to a bucket, so no rows can be added "
                "here. Add them in the bucket, or load the copy and save it to another folder."
            )
        # Adding rows deletes nothing of the user's, so a data set may have their files beside it.
        for folder in (root, self.path):
            if not reader.is_store(folder):
                array_writer.refuse_foreign(folder, but=PARTS)
        self.hold(self.path)
        try:
            self._reopen()
        except BaseException:
            self.close()
            raise

    def published(self, *, own: bool) -> Iterator[tuple[str, Manifest]]:
        for folder in [self.path] if own else _folders(self.root):
            if (folder / MANIFEST).is_file():
                yield str(folder), manifest.read(folder / MANIFEST)

    def publish(self, published_rows: int, last_check: Callable[[], None]) -> None:
        with array_writer.blamed(self.path):
            self._sync()
            draft = manifest.draft(self.path, Manifest(self._arrays, self.meta))
            with logs.recorded_flush(self.root, self.meta[PART_ID], published_rows):
                last_check()
                self._require_own_manifest()
                os.replace(draft, self.path / MANIFEST)
                self._flushed = self._manifest_now()
            _sync_folder(self.path)
            if not published_rows:
                _sync_folder(self.path.parent)
                (self.path / JOURNAL).unlink(missing_ok=True)

    def _manifest_now(self) -> bytes | None:
        try:
            return (self.path / MANIFEST).read_bytes()
        except FileNotFoundError:
            return None

    def _require_own_manifest(self) -> None:
        if not self.is_held or self._manifest_now() != self._flushed:
            raise self._taken_over()

    def _reopen(self) -> None:
        """Goes back to the last flush, and drops whatever a killed writer added after it."""
        self._flushed = self._manifest_now()
        has_journal = (self.path / JOURNAL).exists()
        if has_journal and manifest.read(self.path / JOURNAL).meta.get("job"):
            raise DataError(
                f"{self.path} holds an unfinished pack. Run jaxdata pack again to finish it, or "
                "choose another folder."
            )
        if (self.path / MANIFEST).exists():
            reader.open_store(self.path)  # This checks its files.
            saved = manifest.read(self.path / MANIFEST)
            require_source(self.name, saved)
            # Pieces, as copied from a bucket, cannot grow. The sweep removes them once joined.
            for entry in (entry for entry in saved.arrays.values() if entry.pieces):
                self._rewrite(entry)
                entry.pieces = ()
                manifest.write(self.path / MANIFEST, saved)
                _sync_folder(self.path)
                self._flushed = self._manifest_now()
            self._arrays, self.meta = saved.arrays, saved.meta
            (self.path / JOURNAL).unlink(missing_ok=True)
        elif has_journal or not any(map(manifest.DATA_FILE.fullmatch, os.listdir(self.path))):
            self.meta[PART_ID] = secrets.token_hex(8)
            self.checkpoint()  # The journal shows that the manifest is not lost, but yet to come.
        else:
            raise manifest.damaged(self.path / MANIFEST, "the file is missing")
        self.meta.setdefault(PART_ID, secrets.token_hex(8))
        array_writer.sweep(self.path)
        self.claim()
        self._require_own_manifest()  # A writer that the lock did not stop may have flushed since.
        for entry in self._arrays.values():
            file = self.path / entry.file
            # After `cp -al` or the like, another data set has the same file, and may add to it.
            if file.is_symlink() or file.stat().st_nlink > 1:
                self._rewrite(entry)
            if file.stat().st_size > entry.nbytes:
                os.truncate(file, entry.nbytes)

    def _rewrite(self, entry: Entry) -> None:
        """Copies an array into one new file, which nothing else shares."""
        scratch = self.path / SCRATCH
        try:
            with array_writer.blamed(self.path), open(scratch, "wb") as copy:
                for piece in entry.files:
                    with open(self.path / piece.file, "rb") as file:
                        shutil.copyfileobj(file, copy)
                copy.flush()
                os.fsync(copy.fileno())
            os.replace(scratch, self.path / entry.file)
        finally:
            scratch.unlink(missing_ok=True)


def require_source(name: str, saved: Manifest) -> None:
    """Raises unless rows can be added to a store."""
    if saved.meta.get("kind") != "source" or saved.version < 2:
        raise DataError(
            f"{name} holds plain arrays, or a save of an older jaxdata, so no rows can be added. "
            "Choose another folder, or load the source and save it again."
        )


def rows_in(arrays: dict[str, Entry]) -> int:
    """Counts the rows in the arrays of a source. Only the names of fields lack a leading `_`."""
    return next((entry.shape[0] for name, entry in arrays.items() if name[:1] != "_"), 0)


def _folders(root: Path) -> Iterator[Path]:
    """Yields the folders of a data set, without listing more of thousands than are asked for."""
    yield root
    if (root / PARTS).is_dir():
        with os.scandir(root / PARTS) as entries:
            yield from map(Path, entries)


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


# Rows that await a flush are uploaded early once they take this much of the local disk.
STAGED_BYTES = 256 << 20
_LONGEST_PAUSE_SECONDS = 2.0


class BucketPartWriter(PartWriter):
    """Holds one part of the data set in `bucket`, or its own rows if `part` is None.

    Its arrays are only the rows that have not been uploaded yet, in a folder of the cache.
    """

    def __init__(self, bucket: Client, part: str | None) -> None:
        self._entry = disk.root() / f"upload-{disk.digest(bucket.key, part)}"
        super().__init__(self._entry / DATA, None)
        self.name = bucket.name.rstrip("/") + (f"/{PARTS}/{part}" if part else "")
        self._bucket, self._part = bucket, part or ""
        self._log: list[Commit] = []
        self._whole_parts: dict[str, str] = {}  # The folders of stores that no commit has to name.
        self._pending: list[str] = []  # The stores that are uploaded, and await a commit.
        self._abandoned: set[str] = set()
        self._uploaded_rows = 0
        with disk.explained():
            self.hold(self._entry)
        try:
            cache.add_origin([self._entry], bucket.name)
            with disk.explained():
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
        with disk.explained(), super().all_or_nothing():
            yield

    def publish(self, published_rows: int, last_check: Callable[[], None]) -> None:
        self._upload()
        pause = 0.02
        while self._pending:
            last_check()
            commit = Commit(self._part, tuple(self._pending), self._uploaded_rows)
            if self._create(logs.commit_file(len(self._log)), commit.as_bytes()):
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
        marker = f"{COMMIT_LOG}/{manifest.LOCK}"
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
            if logs.part_of(folder) == self._part:
                self._abandoned.add(folder)
            elif logs.part_of(folder) is None and rest == [MANIFEST]:
                self._whole_parts[folder] = f"{PARTS}/{folder}/"
        if (folder_name := self._whole_parts.get(self._part)) is not None:
            saved = self._manifest(folder_name)
            require_source(self.name, saved)
            self.meta["class_names"] = saved.meta.get("class_names")
            self.meta |= {"roles": saved.meta["roles"]} if "roles" in saved.meta else {}
            self._uploaded_rows = rows_in(saved.arrays)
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
            store = logs.store_name(self._part, self._uploaded_rows)
            self._abandoned.add(store)  # It stays so if the upload fails.
            with disk.explained():
                self._record(MANIFEST, self.meta)
            sent = publish.send_arrays(self.path, self._bucket, f"{PARTS}/{store}/")
            self._bucket.put(f"{self._bucket.path}/{PARTS}/{store}/{MANIFEST}", sent.as_bytes())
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

        count = logs.commit_count(
            list(self._bucket.files_below(f"{self._bucket.path}/{COMMIT_LOG}"))
        )
        names = list(map(logs.commit_file, range(len(self._log), count)))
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
        name = folder + MANIFEST
        return manifest.parse(f"{self._bucket.name}/{name}", self._read(name))

    def _remove_abandoned(self) -> None:
        """Deletes the uploads of earlier writers, which they cannot publish after our commit."""
        for store in self._abandoned:
            folder = f"{self._bucket.path}/{PARTS}/{store}"
            with contextlib.suppress(DataError), self._bucket.hurried():  # They only take room.
                for name in self._bucket.files_below(folder):
                    self._bucket.delete(f"{folder}/{name}")
        self._abandoned.clear()

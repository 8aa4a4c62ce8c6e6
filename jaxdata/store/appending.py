"""Adds rows to the end of a store while readers, and the writers of other parts, are at work."""

import abc
import contextlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from jaxdata.errors import DataError
from jaxdata.store import commits, flushes, manifest, reader, writer
from jaxdata.store.manifest import (
    JOURNAL,
    LOCK,
    MANIFEST,
    PART_ID,
    PARTS,
    SCRATCH,
    Entry,
    Manifest,
)


class PartWriter(writer.Writer, abc.ABC):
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
        self._claim = self.path / writer.CLAIM.format(secrets.token_hex(8))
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
            with writer.blamed(self.path):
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


class Appender(PartWriter):
    """Holds one part of the data set in `root`, or the folder's own rows if `part` is None."""

    def __init__(self, root: Path, part: str | None) -> None:
        super().__init__(root if part is None else root / PARTS / part, None)
        self.root, self.name = root, str(self.path)
        if (root / commits.LOG).is_dir():
            raise DataError(
                f"{root} is a copy of what jd.writer wrote to a bucket, so no rows can be added "
                "here. Add them in the bucket, or load the copy and save it to another folder."
            )
        # Adding rows deletes nothing of the user's, so a data set may have their files beside it.
        for folder in (root, self.path):
            if not reader.is_store(folder):
                writer.refuse_foreign(folder, but=PARTS)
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
        with writer.blamed(self.path):
            self._sync()
            draft = manifest.draft(self.path, Manifest(self._arrays, self.meta))
            with flushes.recorded(self.root, self.meta[PART_ID], published_rows):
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
            self._arrays, self.meta = saved.arrays, saved.meta
            (self.path / JOURNAL).unlink(missing_ok=True)
        elif has_journal or not any(map(manifest.DATA_FILE.fullmatch, os.listdir(self.path))):
            self.meta[PART_ID] = secrets.token_hex(8)
            self.checkpoint()  # The journal shows that the manifest is not lost, but yet to come.
        else:
            raise manifest.damaged(self.path / MANIFEST, "the file is missing")
        self.meta.setdefault(PART_ID, secrets.token_hex(8))
        writer.sweep(self.path)
        self.claim()
        self._require_own_manifest()  # A writer that the lock did not stop may have flushed since.
        for entry in self._arrays.values():
            file = self.path / entry.file
            # After `cp -al` or the like, another data set has the same file, and may add to it.
            if file.is_symlink() or file.stat().st_nlink > 1:
                with writer.blamed(self.path), open(self.path / SCRATCH, "wb") as copy:
                    shutil.copyfile(file, copy.name)
                    os.fsync(copy.fileno())
                os.replace(copy.name, file)
            if file.stat().st_size > entry.nbytes:
                os.truncate(file, entry.nbytes)


def require_source(name: str, saved: Manifest) -> None:
    """Raises unless rows can be added to a store."""
    if saved.meta.get("kind") != "source" or saved.version < 2:
        raise DataError(
            f"{name} holds plain arrays, or a save of an older jaxdata, so no rows can be added. "
            "Choose another folder, or load the source and save it again."
        )


def rows_in(arrays: dict[str, Entry]) -> int:
    """The number of rows in the arrays of a source. Only fields' names lack a leading `_`."""
    return next((entry.shape[0] for name, entry in arrays.items() if name[:1] != "_"), 0)


def _folders(root: Path) -> Iterator[Path]:
    """The folders of a data set, without listing more of thousands than are asked for."""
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

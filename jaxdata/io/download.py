"""Fetches one file, going on from where an earlier attempt or an earlier process stopped."""

import concurrent.futures
import contextlib
import threading
from pathlib import Path

from jaxdata.io import remote_files
from jaxdata.io.progress import progress
from jaxdata.io.remote_files import Match, Server, UnreachableError


class Downloads:
    """The downloads of one call, which share a progress bar and stop together.

    Attributes:
        failed: Once it is set, every download ends at its next chunk.
    """

    def __init__(self, name: str, total: int) -> None:
        self.failed = threading.Event()
        self._bar = progress(f"Fetching {name}", total or None, "B")

    def close(self) -> None:
        """Takes the progress bar away."""
        self._bar.close()

    def fetch(self, server: Server, match: Match, file: str, target: Path) -> None:
        """Completes `target`, which is empty or holds the start of this version of the file."""
        size = match.files[file].size
        furthest = target.stat().st_size

        def attempt() -> bool:
            nonlocal furthest
            try:
                self._append(server, match, file, target)
            except UnreachableError:
                if target.stat().st_size <= furthest:
                    raise
                # Only failures in a row count, so that a long download survives many cuts.
                furthest = target.stat().st_size
                return False
            return True

        try:
            while not remote_files.retried(attempt, server.attempts):
                continue
            if size not in (None, target.stat().st_size):
                raise remote_files.changed(server.name, file or match.path)
        except remote_files.ChangedError:
            target.unlink()
            raise

    def _append(self, server: Server, match: Match, file: str, target: Path) -> None:
        self._stop_if_failed()
        start, chunks = server.read(match, file, target.stat().st_size)
        with contextlib.closing(chunks), open(target, "ab") as out:
            out.truncate(start)
            for chunk in chunks:
                out.write(chunk)
                self._bar.update(len(chunk))
                self._stop_if_failed()

    def _stop_if_failed(self) -> None:
        if self.failed.is_set():
            raise concurrent.futures.CancelledError

"""Fetches one file, going on from where an earlier attempt or an earlier process stopped."""

import concurrent.futures
import threading
from pathlib import Path

from jaxdata.io.clients import Client, Match
from jaxdata.io.progress import progress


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

    def fetch(self, server: Client, match: Match, file: str, target: Path) -> None:
        """Completes `target`, which is empty or holds the start of this version of the file."""
        path = f"{match.path}/{file}" if file and match.path else file or match.path
        self._advance(0)
        server.download(path, match.files[file], target, self._advance)

    def _advance(self, count: int) -> None:
        self._bar.update(count)
        if self.failed.is_set():
            raise concurrent.futures.CancelledError

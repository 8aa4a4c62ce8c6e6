"""`writer`: adds batches to a data set that can be read, and can survive a kill, at any time."""

import atexit
import contextlib
import functools
import logging
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxdata.codecs.survey import Survey
from jaxdata.data import storage
from jaxdata.data.columns import RowSpec
from jaxdata.data.combining import require_labels_below
from jaxdata.data.source import make_source
from jaxdata.errors import DataError, whole_number
from jaxdata.io.tree import Node, Tree
from jaxdata.store.part_writers import BucketPartWriter, FolderPartWriter, PartWriter
from jaxdata.store.publish import place_of
from jaxdata.store.reader import Store
from jaxdata.writing import batches

_PART_NAME = re.compile(r"(?!jaxdata\.)\w[\w.+=@-]{0,199}", re.ASCII)
_OPEN: "weakref.WeakSet[DataWriter]" = weakref.WeakSet()


def writer(
    path: str | os.PathLike[str],
    *,
    part: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> "DataWriter":
    """Opens a data set to add rows to it, in constant memory. `load` reads it at any time.

    Readers see exactly the rows that were flushed, also after the writer was killed. Opening the
    same path and part again continues after the last of those rows.

    Args:
      path: A folder that is new or empty, or that `writer` or `save` wrote; or such a URL, as in
        `s3://a/b`. There, each flush uploads its new rows as a few objects.
      part: A number or a name of this process's own, if several write at once. `load` joins the
        parts in numeric order of their names.
      storage_options: For a URL: credentials and other settings of the file system.

    Returns:
      A context manager with `append(**batch)`, `flush()` and `len()`. Leaving it flushes, also
      after an exception, and so do `close()`, dropping the writer and the end of the program.
      Only the process that opened it can use it.

    Raises:
      DataError: If another writer has this part open, or the folder holds only other files. A
        writer of the same part on another machine is found only when one of the two flushes.

    >>> import tempfile, numpy as np, jaxdata as jd
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with writer(folder) as out:
    ...         while len(out) < 4:
    ...             out.append(image=np.zeros((2, 8, 8, 3), np.uint8), prompt=["a cat", "a dog"])
    ...             out.flush()
    ...     len(jd.load(folder))
    4
    """
    if not os.fspath(path):
        raise DataError("writer needs a local folder or a bucket's URL, found ''.")
    name = part if isinstance(part, str | None) else str(whole_number("part", part, 0, 2**63))
    if name is not None and not _PART_NAME.fullmatch(name):
        raise ValueError(
            "part must be a number, or a name of up to 200 letters, digits and _.+=@- that starts "
            f"with a letter or a digit, but not with 'jaxdata.'; found {part!r}."
        )
    place = place_of(path, storage_options)
    return DataWriter(
        FolderPartWriter(place.absolute(), name)
        if isinstance(place, Path)
        else BucketPartWriter(place, name)
    )


class DataWriter:
    """One open part of a data set. Several threads may share it."""

    def __init__(self, out: PartWriter) -> None:
        self._out, self._name, self._survey = out, out.name, Survey()
        self._lock, self._is_open, self._process = threading.RLock(), False, os.getpid()
        try:
            self._spec = _spec_of(out, own=True)
        except BaseException:
            out.close()
            raise
        self._flushed = len(self)
        storage.mark_as_source(out, out.meta.get("class_names"))
        self._is_open = True
        _OPEN.add(self)
        _flush_at_exit()

    def __len__(self) -> int:
        """The rows of this part so far, flushed or not."""
        with self._lock:
            return self._out.rows

    def append(self, /, **batch: Any) -> None:
        """Adds a batch, whole or not at all. Its arrays may be changed once this returns.

        Args:
          **batch: For each field, a NumPy or JAX array `[N, ...]`; a list of N strings, bytes or
            lists; or one scalar for all rows. `image` is uint8 `[N, H, W, C]`, or a list of the
            bytes of N image files. `label` is integers, or a float array `[N, classes]`. Beside
            files, masks, further images and maps are lists of files or of arrays. The rows
            of a field may vary in length if its first batch gives them as a Python list, and not
            as one array. A pipeline's batch loses its padding rows, and its fields that start
            with `_`.

        Returns:
          None.

        Raises:
          DataError: If the fields, shapes or dtypes are not those of the earlier rows or of the
            other parts. The writer stays usable, and keeps all earlier batches.
        """
        with self._own_lock():
            self._require_open()
            spec, survey = self._spec or _spec_of(self._out), self._survey.copy()
            checked = batches.checked_batch(self._name, batch, spec, survey)
            others = "earlier rows" if self._spec else "other parts"
            spec = batches.joined_spec(self._name, batches.spec_of(checked), spec, others)
            if (names := self._out.meta["class_names"]) and "label" in checked:
                labels = make_source(self._name, {"label": checked["label"]})
                require_labels_below(labels, len(names), "the saved source has")
            self._out.require_held()
            with self._out.all_or_nothing():
                batches.append_batch(self._out, checked)
                self._spec, self._survey = spec, survey

    def flush(self) -> None:
        """Puts all rows so far on the disk or in the bucket, and makes them visible to `load`.

        Returns:
          None.
        """
        with self._own_lock():
            self._require_open()
            if len(self) > self._flushed:
                self._out.require_held()
                self._out.publish(self._flushed, self._require_like_other_parts)
                self._flushed = len(self)

    def close(self) -> None:
        """Flushes, and lets another writer open this part.

        Returns:
          None.
        """
        if os.getpid() != self._process:  # The rows and the lock are the parent's.
            return
        with self._lock:
            if self._is_open:
                try:
                    self.flush()
                finally:
                    self._is_open = False
                    self._out.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting():  # By then the rows are flushed, and the modules may be gone.
            self.close()

    def __reduce__(self) -> Any:
        raise self._foreign()

    def __repr__(self) -> str:
        return f"DataWriter({self._name}: {len(self)} rows, {self._flushed} flushed)"

    def _own_lock(self) -> Any:
        # This comes before the lock, which a thread of the parent may have held during a fork.
        if os.getpid() != self._process:
            raise self._foreign()
        return self._lock

    def _foreign(self) -> DataError:
        return DataError(
            f"The writer of {self._name} belongs to process {self._process}, which opened it. In "
            "each other process, open jd.writer(path, part=...) with a part of its own."
        )

    def _require_open(self) -> None:
        if not self._is_open:
            raise ValueError(f"The writer of {self._name} is closed. Open it again with jd.writer.")

    def _require_like_other_parts(self) -> None:
        # Another part may have been flushed for the first time since our first batch.
        if not self._flushed:
            batches.joined_spec(self._name, self._spec, _spec_of(self._out), "other parts")


def _flush_open_writers() -> None:
    for out in list(_OPEN):
        try:
            if out._is_open and out._process == os.getpid():
                out.flush()
        except (DataError, OSError):
            logging.getLogger("jaxdata").exception("%r could not be flushed at exit.", out)


@functools.cache
def _flush_at_exit() -> None:
    # An upload needs thread pools, and every public hook runs after those are shut down. This one
    # is what `concurrent.futures` uses, and unlike `atexit` it also runs under `multiprocessing`.
    # `atexit` is for threads that write after it.
    with contextlib.suppress(RuntimeError):  # The main thread has ended already.
        threading._register_atexit(_flush_open_writers)  # type: ignore[attr-defined]
    atexit.register(_flush_open_writers)


def _spec_of(out: PartWriter, *, own: bool = False) -> RowSpec:
    """One row of the data set, or of this part. One store tells it, since all were checked."""
    spec: RowSpec = {}
    for name, saved_as in out.published(own=own):
        # An array's first row is enough to show its type, and zeros serve as well as its values.
        arrays = {
            key: np.zeros([min(n, 1) for n in entry.shape[:1]] + entry.shape[1:], entry.dtype)
            for key, entry in saved_as.arrays.items()
        }
        store = Store(Node(Tree(), name), arrays, saved_as.meta, "", 0)
        found = batches.spec_of(storage.read_columns(store, name))
        spec = batches.joined_spec(name, found, spec, "other parts")
        if spec and batches.ANY_LIST not in spec.values():
            break
    return spec

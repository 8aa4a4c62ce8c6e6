"""`annotate`: a resumable pass of a function over a source, whose results stay with their rows."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np

from jaxdata.data.columns import FieldSpec, RowSpec, describe_spec, is_fixed
from jaxdata.data.source import Source, columns_of, name_of, replaced, table_of
from jaxdata.device.placement import require_agreement, split_over
from jaxdata.errors import DataError, whole_number
from jaxdata.io import disk, urls
from jaxdata.io.progress import progress
from jaxdata.pipeline import Pipeline, runner_of
from jaxdata.plan.schedule import Cursor, Handover, host_share
from jaxdata.results import joining
from jaxdata.results.identity import Identities
from jaxdata.results.joining import Location, Results
from jaxdata.writing.writer import writer

# The time between flushes is a tenth of the time so far, within these bounds. In a bucket each
# flush makes new objects.
_FIRST_FLUSH_SECONDS, _MOST_SECONDS, _MOST_SECONDS_IN_A_BUCKET = 1.0, 30.0, 300.0
# Results wait for the writer until there are this many, since it costs about as much for any batch.
_WAITING_ROWS, _WAITING_BYTES = 1 << 15, 16 << 20


def annotate(
    source: Source,
    function: Callable[[dict[str, jax.Array]], Mapping[str, Any]],
    path: Location,
    *,
    batch_size: int,
    host: Sequence[Any] = (),
    device: Sequence[Any] = (),
    masks: Sequence[str] | Mapping[str, int] = (),
    boxes: Sequence[str] = (),
    aligned: Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache_bytes: float | None = None,
) -> Source:
    """Calls a function on every row once, and stores its results. No image is copied.

    The same call goes on after its last flush if it was stopped, and computes only the new rows
    if the data has grown. Under `jax.distributed`, all hosts make the call and divide the rows.

    Args:
      source: The rows. The function does not get text, or other fields that no device can take.
      function: `batch -> dict`. The batch is like one of `for_jit`, on this host's own devices,
        and may end in padding. Each value of the result is an array with one entry for each row of
        the batch, or a list of as many strings.
      path: A folder or a bucket's URL, which all hosts share. It is new, or holds results of the
        same ops on this data. Give each function, and each set of weights, a path of its own.
      batch_size: The number of rows that all hosts take together.
      host: The ops that run on the host, as in `Pipeline`.
      device: The ops that run on the devices.
      masks: The fields that follow the image as masks, as in `Pipeline`.
      boxes: Those that follow it as boxes.
      aligned: Those that follow it as further images.
      storage_options: For a URL as `path`: credentials and other settings, as in `load`.
      cache_bytes: For a URL as `path`: streams the results, as in `load`.

    Returns:
      `source.joined(path)`, without any rows that were skipped as damaged.

    Raises:
      DataError: If `path` holds anything else, or a result does not fit. What was stored stays.

    >>> import tempfile, jaxdata as jd
    >>> def peak(batch):
    ...     return {"peak": batch["image"].max(axis=(1, 2, 3))}
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     annotate(jd.load("sample", "test"), peak, folder, batch_size=256).spec["peak"].dtype
    dtype('uint8')
    """
    if not (isinstance(source, Source) and callable(function)):
        raise TypeError(
            f"annotate needs a source and a function; found {source!r} and {function!r}."
        )
    hosts, me = jax.process_count(), jax.process_index()
    share = host_share(whole_number("batch_size", batch_size, 1), hosts)
    settings = {"storage_options": storage_options, "cache_bytes": cache_bytes}
    arguments = {"batch_size": share, "host": host, "device": device}
    arguments |= {"masks": masks, "boxes": boxes, "aligned": aligned}
    pipeline = _pipeline(replaced(source, weights=None, groups=None), arguments)
    field = joining.identity_field(ops := repr([*pipeline.host, *pipeline.device]))
    identities, results = Identities(source), Results.at(path, settings)
    todo = np.array([[0, len(source)]])
    if results:
        if results.identity != field:
            raise DataError(
                f"{results.name} holds results of other ops than {ops}. Give the same host= and "
                "device= as before, or choose another path."
            )
        todo = joining.lacking(identities.view, results.runs_for(identities, name_of(source)))
    if hosts > 1:  # No host passes this before all have seen what is stored.
        data = table_of(cast(Source, pipeline.data)).fingerprint
        require_agreement({"data": data, "ops": field, "results": disk.digest(todo.tolist())})
    total = int(np.diff(todo).sum())
    if len(own := _between(todo, total * me // hosts, total * (me + 1) // hosts)):
        pipeline = dataclasses.replace(pipeline, _continues=_handover(own, len(source)))
        with writer(path, part=me, storage_options=storage_options) as out:
            sink = _Sink(out, urls.shown(str(path)), identities, field)
            _run(pipeline, function, sink, int(np.diff(own).sum()))
    require_agreement({"progress": "done"})  # Every host has flushed by the time this returns.
    columns = (part for parts in columns_of(source).values() for part in parts)
    skips_damage = any(getattr(part, "unchecked", None) == "mask" for part in columns)
    return joining.joined(source, path, skips_damage, settings)


def _pipeline(source: Source, arguments: Mapping[str, Any]) -> Pipeline:
    """One pass over the rows in order, without the fields that would not reach a device."""
    made = Pipeline(source, shuffle=False, epochs=1, **arguments)
    runner = runner_of(made)
    loose = {
        k for k, spec in runner.host.python.spec.items() if k != "image" and not is_fixed(spec)
    }
    if loose and loose < source.spec.keys() and not runner.host.steps.functions:
        return _pipeline(source.select(*(k for k in source.spec if k not in loose)), arguments)
    return made


def _between(runs: np.ndarray, first: int, stop: int) -> np.ndarray:
    """Of the rows in some runs `[R, 2]`, the runs of those from the place `first` to `stop`."""
    ends = np.cumsum(np.diff(runs), axis=0)
    places = np.concatenate([ends - np.diff(runs), ends], axis=1)
    cut = runs + places.clip(first, stop) - places
    return cut[cut[:, 0] < cut[:, 1]]


def _handover(runs: np.ndarray, rows: int) -> Handover | None:
    """Where a plan must start for its one epoch to be just these rows, under their own numbers.

    It goes on in an epoch that had one more row at its head, as after its source has grown.
    """
    count = int(np.diff(runs).sum())
    cursor, with_head = Cursor(0, 1, count + 1, head=1), np.concatenate([[[0, 1]], runs])
    return Handover(0, (cursor,), ((1, 1),), (with_head,)) if count < rows else None


def _run(pipeline: Pipeline, function: Callable[..., Any], sink: "_Sink", rows: int) -> None:
    """Feeds the sink. Each result is taken while the devices work on the next batch."""
    earlier = None
    with contextlib.ExitStack() as stack:
        bar = stack.enter_context(progress(f"Annotating {sink.name}", rows))
        stream = stack.enter_context(pipeline.for_jit(split_over(jax.local_devices())))
        stack.callback(sink.write)
        try:
            for batch in stream:
                # These are read first, since the function may donate the batch.
                index, mask = _on_host(batch["_index"]), _on_host(batch["_mask"])
                try:
                    result = function(batch)
                except Exception as error:
                    error.add_note(
                        f"jd.annotate's function raised this on the batch from row {index[0]}. "
                        f"Earlier results are kept in {sink.name}, and the same call goes on."
                    )
                    raise
                arrays, taken, earlier = sink.checked(index, result), earlier, None
                if taken:
                    bar.update(sink.take(*taken))
                earlier = index, mask, arrays
        finally:
            if earlier:
                bar.update(sink.take(*earlier))


class _Sink:
    """Checks the function's results, and writes them with the identities of their rows."""

    def __init__(self, out: Any, name: str, identities: Identities, field: str) -> None:
        self._out, self.name, self._identities, self._field = out, name, identities, field
        self._spec: RowSpec = {}
        self._waiting: list[dict[str, np.ndarray]] = []
        self._rows, self._bytes, self._is_new = 0, 0, True
        self._began = self._flushed = time.monotonic()
        self._most = _MOST_SECONDS_IN_A_BUCKET if urls.is_url(name) else _MOST_SECONDS

    def take(self, index: np.ndarray, mask: np.ndarray, arrays: dict[str, Any]) -> int:
        """Takes the checked results of the rows `index`, and gives how many were no padding."""
        arrays = {name: _on_host(x) for name, x in arrays.items()} | {
            "_index": index,
            "_mask": mask,
        }
        self._waiting.append(arrays)
        self._rows += (count := int(np.count_nonzero(mask)))
        self._bytes += sum(x.nbytes for x in arrays.values())
        now = time.monotonic()
        pause = min(max((now - self._began) / 10, _FIRST_FLUSH_SECONDS), self._most)
        is_due = now > self._flushed + pause
        # The first batch is written at once, so that one which cannot be stored is found early.
        if is_due or self._rows >= _WAITING_ROWS or self._bytes >= _WAITING_BYTES or self._is_new:
            self.write()
        if is_due:
            self._out.flush()
            self._flushed = time.monotonic()
        return count

    def write(self) -> None:
        """Hands the waiting results to the writer."""
        waiting, count = self._waiting, self._rows
        self._waiting, self._rows, self._bytes, self._is_new = [], 0, 0, False
        if count:
            fields = {k: np.concatenate([one[k] for one in waiting]) for k in waiting[0]}
            mask = fields.pop("_mask")
            fields = fields if mask.all() else {k: x[mask] for k, x in fields.items()}
            rows = fields.pop("_index")
            self._out.append(**fields, **{self._field: self._identities.of(rows)})

    def checked(self, index: np.ndarray, result: Any) -> dict[str, Any]:
        """Checks what the function made of the rows `index`, without waiting for a device."""

        def refuse(found: str, fix: str) -> DataError:
            return DataError(
                f"{self.name}: for the batch from row {index[0]}, the function returned {found}. "
                f"{fix}. Earlier results are kept."
            )

        if not isinstance(result, Mapping) or all(str(k).startswith("_") for k in result):
            found = "no field" if isinstance(result, Mapping) else type(result).__name__
            raise refuse(found, "Return a dict of arrays, such as {'score': scores}")
        arrays = {}
        for name in (name for name in result if not str(name).startswith("_")):
            try:
                arrays[name] = values = _own_array(result[name])
            except ValueError:
                raise refuse(f"{name!r} with rows of several shapes", "Pad them to one") from None
            if values.shape[:1] != index.shape:
                fix = f"Give it one entry for each of the {len(index)} rows, padding included"
                raise refuse(f"{name!r} with the shape {list(values.shape)}", fix)
        spec = {name: FieldSpec(x.shape[1:], x.dtype) for name, x in arrays.items()}
        self._spec = self._spec or spec
        if spec != self._spec:
            found = f"{describe_spec(spec)}, where earlier rows have {describe_spec(self._spec)}"
            raise refuse(found, "Return the same fields, shapes and dtypes for every batch")
        return arrays


def _on_host(values: Any) -> np.ndarray:
    """Copies an array, also under a transfer guard. A view could keep a whole batch in memory."""
    with jax.transfer_guard_device_to_host("allow"):
        return np.array(values)


def _own_array(values: Any) -> Any:
    """Copies values that could change, since a function may use one buffer for every batch."""
    if isinstance(values, jax.Array):
        return values
    is_text = isinstance(values, list | tuple) and all(isinstance(x, str | bytes) for x in values)
    array = np.array(values, object) if is_text else np.asarray(values)
    return array.astype(object if array.dtype.kind in "US" else array.dtype)

"""Turns stream states of versions 1 and 2 into today's. No other module knows those versions.

Version 1 held its settings as text, and no cursors. Version 2 had today's structure. Both knew a
source by a sample of its rows and by its row numbers. Here that hash is computed as it was then,
and where it matches, today's fingerprint of the same rows takes its place.
"""

import ast
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata import state as states
from jaxdata.codecs import images, records
from jaxdata.codecs.records import SMALL_PIXELS
from jaxdata.data import fingerprints, growth
from jaxdata.data.columns import ENCODED_IMAGE, Column, Dense, FieldSpec, as_summary
from jaxdata.data.encoded import Encoded
from jaxdata.data.fingerprints import Runs, rows_at
from jaxdata.data.source import Source, image_sizes, table_of
from jaxdata.data.views import View
from jaxdata.ops.base import Op
from jaxdata.plan.schedule import PER_HOST, Plan

_State = Mapping[str, Any]
_ViewsByField = Mapping[str, View]
_Samples = dict[str, tuple[FieldSpec, bytes]]
_MOST_PIECES = 5  # The ways to group the pieces of a concat grow faster than exponentially.


def with_settings_of(
    state: _State, identity: states.Identity, ops: Sequence[Op], following: str
) -> _State:
    """Gives an old state today's hashes of the ops and the order, if it has this pipeline's.

    `following` describes the named masks and boxes. A state that names none fits too, since its
    run may have left behind a field that has to be named today.
    """
    if state["version"] == states.VERSION:
        return state
    was = state["fingerprint"]["ops"]
    if state["version"] == 1:
        now = ", ".join(op.describe(version=1) for op in ops) or "None"
        differs = was not in (now, now + following)
        state = _in_integers(state)
        state["differences"] = [f"ops was {was} and is {now}{following}"] * differs
    hashes = dict(state["fingerprint"])
    if state["version"] == 1 or was == states.hashed(identity.ops.removesuffix(following)):
        hashes["ops"] = states.hashed(identity.ops)
    # The weights of a mix with fixed quotas were not hashed.
    if hashes["order"] == identity.order(with_weights=bool(identity.plan.form.carried)):
        hashes["order"] = identity.order()
    return {**state, "fingerprint": hashes}


def upgraded(state: _State, sources: Sequence[Source]) -> _State:
    """Converts a state to today's version.

    If a source no longer has its saved rows, its old hash stays, so that the state is refused.
    """
    if state["version"] == states.VERSION:
        return state
    state = state if "sources" in state else _in_integers(state)
    entries, version = [dict(entry) for entry in state["sources"]], int(state["version"])
    for entry, source in zip(entries, sources, strict=False):
        entry["content"] = _content(version, entry, source)
    return {**state, "version": states.VERSION, "sources": entries}


def _in_integers(state: _State) -> dict[str, Any]:
    """Gives a state of version 1 today's structure. Its cursors come from remaking its plan."""
    settings = state["fingerprint"]
    data = [entry.split(" rows ") for entry in settings["data"].split(", ")]
    quotas, repeats, epochs, shuffle = (
        ast.literal_eval(settings[name]) for name in ("quotas", "repeat", "epochs", "shuffle")
    )
    modes, _, hosts = settings["per_host"].removesuffix(" hosts").partition(" on ")
    plan = Plan(
        sizes=[int(rows) for rows, _ in data],
        weights=[quota / sum(quotas) for quota in quotas],
        repeats=repeats,
        per_host=modes.split(", ") if hosts else ["shard"] * len(data),
        batch_size=sum(quotas),
        seed=0,
        shuffle=False,
        epochs=epochs,
        hosts=int(hosts or 1),
        rounding="batch",
    )
    block, window = shuffle if isinstance(shuffle, list) else (0, 0)
    fingerprint = {"seed": int(settings["seed"]), "epochs": epochs or 0, "hosts": plan.hosts}
    fingerprint |= {"shuffle": int(bool(shuffle)), "block": block, "window": window}
    sources = [
        {
            "rows": plan.sizes[place],
            "content": int(data[place][1], 16),
            "quota": quotas[place],
            "repeat": repeats[place],
            "per_host": PER_HOST.index(plan.per_host[place]) if plan.hosts > 1 else 0,
            **{name: getattr(cursor, name) for name in ("epoch", "position", "epoch_rows")},
        }
        for place, cursor in enumerate(plan.cursors(states.step_of(state)))
    ]
    return {**state, "fingerprint": fingerprint | {"order": 0, "ops": 0}, "sources": sources}


def _content(version: int, entry: Mapping[str, Any], source: Source) -> int:
    """Returns today's `content` of the rows that an old state's entry stands for."""
    count, epoch_rows, saved = (int(entry[name]) for name in ("rows", "epoch_rows", "content"))
    table = table_of(source)
    if not 0 < epoch_rows <= count <= len(source):
        return saved
    for rows, epoch in growth.histories(source, count, epoch_rows):
        if version == 1:
            found: Iterator[int] = (int(text, 16) for text in version_1(table.views, rows))
        else:
            parts = [
                version_2(table.views, runs) for runs in [rows, epoch][: 1 + (epoch_rows < count)]
            ]
            found = (states.hashed("".join(texts)) for texts in zip(*parts, strict=False))
        if saved in found:
            return fingerprints.content_of(table.fingerprint_of(rows), growth.within(rows, epoch))
    return saved


def version_1(views: _ViewsByField, runs: Runs) -> Iterator[str]:
    """Yields the fingerprints that version 1 may have given the rows of `runs`."""
    count = _count(runs)

    def sample(view: View) -> np.ndarray:
        return np.linspace(0, count - 1, min(count, 256 if view.spec.shape else 2**16), dtype=int)

    def read(view: View, rows: np.ndarray) -> np.ndarray:
        return view.collect_content(rows, _summary_version_1, lambda x: isinstance(x, Dense))

    def digest(samples: _Samples, choice: np.ndarray | None) -> str:
        found = hashlib.sha256(str(count).encode())
        found.update(b"" if choice is None else choice.astype(np.int32).data)
        for name, (spec, data) in sorted(samples.items()):
            found.update(f"{name} {spec.shape} {spec.dtype}".encode() + data)
        return found.hexdigest()[:16]

    for samples in _samples(views, runs, sample, read):
        for numbered in _numberings(views):
            main = next(iter(numbered.values()))  # All fields then shared one choice of rows.
            if _choice(main, runs)[1]() is None:
                yield digest(samples, None)
            yield digest(samples, main.resolve(_expanded(runs)))


def version_2(views: _ViewsByField, runs: Runs) -> Iterator[str]:
    """Yields the fingerprints that version 2 may have given the rows of `runs`."""
    count = _count(runs)

    def sample(view: View) -> np.ndarray:
        return fingerprints.sample_of(view.spec, count)

    for samples in _samples(views, runs, sample, fingerprints.summaries):
        for numbered in _numberings(views):
            digest, choices = hashlib.sha256(), {k: _choice(x, runs) for k, x in numbered.items()}
            # Beside a writer's columns, the row numbers of other fields were left out.
            is_written = any(written for written, _ in choices.values())
            for name, (spec, data) in sorted(samples.items()):
                digest.update(f"{name} {spec} {count}".encode(errors="surrogatepass"))
                written, numbers = choices[name]
                if written == is_written and (choice := numbers()) is not None:
                    digest.update(choice.astype(np.int32).data)
                digest.update(data)
            yield digest.hexdigest()[:16]


def _samples(
    views: _ViewsByField,
    runs: Runs,
    sample: Callable[[View], np.ndarray],
    read: Callable[[View, np.ndarray], np.ndarray],
) -> Iterator[_Samples]:
    """Yields each field's spec and the summaries of its sample, in each form that it may have had.

    A TFDS slice whose images were small and of one size had them decoded, whatever its split held.
    """
    rows = {name: rows_at(runs, sample(view)) for name, view in views.items()}
    found = {name: (view.spec, read(view, rows[name]).tobytes()) for name, view in views.items()}
    yield found
    encoded = {name: view for name, view in views.items() if view.spec == ENCODED_IMAGE}
    of_copies = functools.partial(_summary_of_copies, read)
    yield found | {
        name: (view.spec, view.collect_content(rows[name], of_copies).tobytes())
        for name, view in encoded.items()
    }
    pixels = {}
    for name, view in views.items():
        if all(isinstance(part, Encoded) and not part.unchecked for part in view.parts):
            sizes = np.unique(view.collect(rows[name], image_sizes), axis=0)
            if len(sizes) == 1 and sizes.prod() <= SMALL_PIXELS:
                pixels[name] = np.stack(list(view.take(rows[name])))
    for channels in itertools.product((3, 1), repeat=len(pixels)) if pixels else ():
        for (name, values), count in zip(pixels.items(), channels, strict=True):
            view = View((Dense.of(name, values[..., :count] if values.ndim == 4 else values),))
            found = found | {name: (view.spec, read(view, np.arange(len(view))).tobytes())}
        yield found


def _summary_of_copies(read: Callable[..., Any], column: Encoded, rows: np.ndarray) -> np.ndarray:
    """Computes the summaries that these images had in earlier releases.

    Those stored a PNG copy of every WebP, and of every PNG that was not 8-bit RGB or grey.
    """
    found = read(View((column,)), rows).copy()
    for place in np.flatnonzero(column.records.kind[rows] >= records.PNG):
        record, data, _ = column.read(int(rows[place]))
        if record.kind != records.PNG or data[24:26] not in (b"\x08\x00", b"\x08\x02"):
            stored = record._replace(orientation=1, width=images.MAX_SIDE)
            copy = images.as_png(records.decode(stored, data, column.name))
            sizes = record.height, record.width, len(copy)  # These were the summary in version 1.
            is_checksum = found.dtype == np.uint8
            found[place] = as_summary(records.row_checksum(copy))[0] if is_checksum else sizes
    return found


def _numberings(views: _ViewsByField) -> Iterator[_ViewsByField]:
    """Yields the views with each of the row numbers that they may have had. No row is read of them.

    `kmeans_labels` gave `label` the row numbers of the source's first field.
    """
    for numbered in itertools.chain([views], _as_selections(views)):
        yield numbered
        if (label := views.get("label")) is not None:
            other = next((view.rows for name, view in numbered.items() if name != "label"), None)
            for rows in [other, *label.made_of[: len(label.made_of) == 1]]:
                if rows is not None:
                    yield {**numbered, "label": View(label.parts, rows)}


def _as_selections(views: _ViewsByField) -> Iterator[_ViewsByField]:
    """Yields the views as earlier releases numbered their rows after `select` and `concat`.

    Each result of `select` had columns of its own, so `concat` numbered its rows after the rest.
    Which pieces of a concat came from one selection is not known, so every grouping is tried.
    """
    joined = {name: view for name, view in views.items() if len(view.made_of) > 1}
    joined = joined or {name: view for name, view in views.items() if view.rows is not None}
    for view in list(joined.values())[:1]:
        # After a further subset, a piece ends where the row numbers go back.
        ends = np.append(
            np.flatnonzero(np.diff(view.resolve(range(len(view)))) <= 0) + 1, len(view)
        )
        lengths = list(map(len, view.made_of)) or np.diff(ends, prepend=0)
        if len(lengths) > (1 if view.made_of or len(ends) <= _MOST_PIECES else len(view)):
            for groups, by_load in itertools.product(_groupings(len(lengths)), (True, False)):
                of_row = np.repeat(groups, lengths)
                yield {**views, **{k: _apart(x, of_row, by_load) for k, x in joined.items()}}


def _groupings(count: int) -> list[list[int]]:
    """Returns the ways to put `count` things in groups, which are numbered as they first appear."""
    found = [[0]] if count <= _MOST_PIECES else [list(range(count))]
    while len(found[0]) < count:
        found = [[*some, group] for some in found for group in range(max(some) + 2)]
    return found[::-1]


def _apart(view: View, groups: np.ndarray, by_load: bool) -> View:
    """Gives each group of a view's rows its own copy of the columns, or of those of one load."""
    loads = itertools.groupby(view.parts, lambda x: by_load and (x.loaded_by or [x])[0])
    blocks = [View(tuple(parts)) for _, parts in loads]
    starts, rows = np.cumsum([0, *map(len, blocks)]), view.resolve(range(len(view)))
    block = np.searchsorted(starts, rows, side="right") - 1
    keys, firsts, copy = np.unique(groups * len(blocks) + block, True, True)
    # Copies are listed by the piece in which they first appear, and then in their own order.
    pieces = np.cumsum([len(piece) for piece in view.made_of] or np.ones(len(view), int))
    order = np.lexsort((keys, np.searchsorted(pieces, firsts, side="right")))
    listed = [blocks[key % len(blocks)] for key in keys[order]]
    offsets = np.cumsum([0, *map(len, listed)])[np.argsort(order)]
    return View(tuple(x for one in listed for x in one.parts), rows - starts[block] + offsets[copy])


def _choice(view: View, runs: Runs) -> tuple[bool, Callable[[], np.ndarray | None]]:
    """Works out which row numbers earlier releases hashed for a view.

    Returns whether `jd.writer` wrote any of the rows, and a function that gives their numbers. It
    gives None for the first rows in order. A writer's rows were numbered within their parts.
    """
    is_written = np.array([part.flushes is not None for part in view.parts])
    before = np.array([column.rows_before for column in view.parts])
    part_of = functools.partial(np.searchsorted, view.starts[1:-1], side="right")
    if view.rows is None:  # The first and last row of each run tell, with no array of all rows.
        touched = [is_written[part_of(a) : part_of(b - 1) + 1].any() for a, b in runs.tolist()]
        firsts, steps = runs[:, 0], runs[:, 0] - np.append(0, runs[:-1, 1]) + 1
    else:
        firsts = view.rows[_expanded(runs)]
        touched, steps = is_written[part_of(firsts)].tolist(), np.diff(firsts, prepend=-1)
    written = any(touched)

    def local(rows: np.ndarray) -> np.ndarray:
        return rows + (before - view.starts[:-1])[part_of(rows)] if written else rows

    def numbers() -> np.ndarray | None:
        if ((steps == 1) | (written & (steps > 0) & (local(firsts) == 0))).all():
            return None
        return local(view.resolve(_expanded(runs)))

    return written, numbers


def _count(runs: Runs) -> int:
    return int(np.diff(runs).sum())


def _expanded(runs: Runs) -> np.ndarray:
    return np.concatenate([np.arange(*run, dtype=np.int32) for run in runs.tolist()])


def _summary_version_1(column: Column, rows: np.ndarray) -> np.ndarray:
    if isinstance(column, Encoded):
        r = column.records
        size = np.where(r.file_size[rows] > 0, r.file_size[rows], r.length[rows])
        return np.stack([r.height[rows], r.width[rows], size], axis=1).astype(np.float64)
    if not isinstance(column, Dense):
        return column.summary(rows)  # Version 1 had no such column, so no state will match.
    flat = column.values[rows].reshape(len(rows), math.prod(column.spec.shape))
    return flat[:, :: flat.shape[1] // 4096 + 1].astype(np.float64)

"""Reads from a saved state where a changed pipeline must go on, and checks that it can."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from jaxdata import state as states
from jaxdata.data import fingerprints
from jaxdata.data.growth import earlier_rows
from jaxdata.data.source import Source, name_of, table_of
from jaxdata.errors import DataError
from jaxdata.ops import chain
from jaxdata.ops.base import Context, Op
from jaxdata.plan.cursors import Cursor, Origin
from jaxdata.plan.rounding import parts_and_ways
from jaxdata.plan.schedule import PER_HOST, Plan
from jaxdata.plan.shuffle import BlockShuffle


class _Saved(NamedTuple):
    """What a state of any version says of one source. `group` is as in `Origin.groups`."""

    rows: int
    content: str | int
    cursor: Cursor
    group: tuple[int, int]


def identity_of(
    plan: Plan, sources: Sequence[Source], ops: Sequence[Op], named: Context, origin: Origin | None
) -> states.Identity:
    """All that decides the batches of a plan. `named` has the masks and boxes that were named."""
    tables = [table_of(source) for source in sources]
    masks, boxes = dict(named.masks), list(named.boxes)
    following = f" with masks={masks} and boxes={boxes}" if masks or boxes else ""

    def version_1() -> tuple[list[str], str]:
        names = (", ".join(op.describe(version=1) for op in ops) or "None") + following
        return [fingerprints.version_1(table.views) for table in tables], names

    limits = [only for _, only in chain.leaves(chain.place(ops, sources)) if only is not None]
    names = (", ".join(map(repr, ops)) or "none") + (f" for the sources {limits}" if limits else "")
    earlier = origin.epoch_rows if origin else [None] * len(sources)
    first = [
        None if rows is None else fingerprints.of_views(table.views, rows)
        for table, rows in zip(tables, earlier, strict=True)
    ]
    contents, weights = [t.fingerprint for t in tables], [t.weights_hash for t in tables]
    return states.Identity(plan, contents, first, weights, names + following, version_1)


def origin_of(
    state: Any, sources: Sequence[Source], seed: int, shuffle: bool | BlockShuffle
) -> Origin:
    """Returns where the stream of `state` stopped, in terms of today's sources."""
    with states.reading(state, "continued needs"):
        step, settings = states.step_of(state), states.settings_of(state)
        saved = _version_1(settings, step) if state["version"] == 1 else _version_2(state)
    now = {"seed": str(seed), "shuffle": states.shuffle_in_words(shuffle)}
    if changed := [f"{k} was {settings[k]} and is {now[k]}" for k in now if settings[k] != now[k]]:
        raise ValueError(
            f"This pipeline cannot continue the state: {'; '.join(changed)}. Those decide the "
            "order within an epoch, so keep them as they were."
        )
    if len(saved) != len(sources):
        raise ValueError(
            f"The state has {len(saved)} source(s), and this pipeline has {len(sources)}. To bring "
            "a source in later, give it the weight 0 from the start; to drop one, give it 0."
        )
    rows = tuple(_epoch_rows(*each) for each in zip(range(len(saved)), sources, saved, strict=True))
    return Origin(step, tuple(s.cursor for s in saved), tuple(s.group for s in saved), rows)


def _version_2(state: Mapping[str, Any]) -> list[_Saved]:
    saved, hosts = [], int(state["fingerprint"]["hosts"])
    modes = [PER_HOST[int(entry["per_host"])] for entry in state["sources"]]
    lanes = max(int(state["fingerprint"]["shuffle"]), 1)
    for entry, ways in zip(state["sources"], parts_and_ways(modes, hosts, lanes)[1], strict=True):
        rows, cursor = int(entry["rows"]), states.cursor_of(entry)
        if not (cursor.epoch >= 0 and 0 <= cursor.position < cursor.epoch_rows <= rows):
            raise ValueError
        saved.append(_Saved(rows, int(entry["content"]), cursor, (int(entry["repeat"]), ways)))
    return saved


def _version_1(settings: Mapping[str, str], step: int) -> list[_Saved]:
    """Such a state has no cursors, but its settings are enough to make its plan again."""
    data = [entry.split(" rows ") for entry in settings["data"].split(", ")]
    quotas, repeats, epochs = (
        ast.literal_eval(settings[name]) for name in ("quotas", "repeat", "epochs")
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
    groups = zip(plan.repeats, plan.shares.ways, strict=True)
    return list(map(_Saved, plan.sizes, (x for _, x in data), plan.cursors(step), groups))


def _epoch_rows(place: int, source: Source, saved: _Saved) -> np.ndarray | None:
    """Checks that the source still has the saved rows, and finds those of the cursor's epoch."""
    if len(source) < saved.rows:
        _refuse(place, source, f"had {saved.rows} rows, and has {len(source)}")
    views, cursor = table_of(source).views, saved.cursor
    if isinstance(saved.content, str):
        if saved.content in fingerprints.version_1_of_start(views, saved.rows):
            is_whole = saved.rows == len(source) or not cursor.has_begun
            return None if is_whole else np.arange(saved.rows, dtype=np.int32)
    else:
        for rows, whole in _as_it_was(source, saved.rows):
            if cursor.epoch_rows == saved.rows:
                if states.content_hash(whole, None) == saved.content:
                    return rows if cursor.has_begun else None
                continue
            for epoch_rows, part in _as_it_was(source, cursor.epoch_rows):
                if states.content_hash(whole, part) == saved.content:
                    return epoch_rows
    _refuse(place, source, f"does not hold the {saved.rows} rows that it had, with the same fields")


def _as_it_was(source: Source, count: int) -> Iterator[tuple[np.ndarray | None, str]]:
    """Yields the rows that the source may have had at that size, each with their fingerprint.

    It grew either at its end, or wherever its writers added to their parts.
    """
    table = table_of(source)
    if count == len(source):
        yield None, table.fingerprint
        return
    flushed, first = earlier_rows(source, count), np.arange(count, dtype=np.int32)
    for rows in [first] if flushed[-1] == count - 1 else [flushed, first]:
        yield rows, fingerprints.of_views(table.views, rows)


def _refuse(place: int, source: Source, problem: str) -> NoReturn:
    raise DataError(
        f"This pipeline cannot continue the state: the data of source {place} ({name_of(source)}) "
        f"{problem}. A source may only grow, at its end or through jd.writer. Load the same data, "
        "or pass start=state['step'] to go on without keeping each source's place."
    )

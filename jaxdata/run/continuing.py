"""Checks saved states against a pipeline's data, and finds where a changed pipeline goes on."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from jaxdata import state as states
from jaxdata.data import fingerprints, growth
from jaxdata.data.fingerprints import Runs
from jaxdata.data.source import Source, name_of, table_of
from jaxdata.errors import DataError
from jaxdata.ops import chain
from jaxdata.ops.base import Context, Op
from jaxdata.plan.rounding import parts_and_ways
from jaxdata.plan.schedule import Cursor, Handover, Plan
from jaxdata.plan.shuffle import BlockShuffle
from jaxdata.run import migration

# A source of up to this many rows is fingerprinted at once, so that a stream has a state even after
# its files or its server have failed. A larger one waits until a state is needed, to start quickly.
_EAGER_ROWS = 1 << 24


def identity_of(
    plan: Plan,
    sources: Sequence[Source],
    ops: Sequence[Op],
    named: Context,
    handover: Handover | None,
) -> states.Identity:
    """Gathers all that decides the batches of a plan, to write and check its states.

    `named` has only the following fields that the user named, since the rest depend on the data.
    """
    tables = [table_of(source) for source in sources]
    masks, boxes = dict(named.masks), list(named.boxes)
    following = f" with masks={masks} and boxes={boxes}" if masks or boxes else ""
    following += f" with aligned={list(named.aligned)}" if named.aligned else ""
    following += f" without {list(named.staying)}" if named.staying else ""
    # An op's description does not tell two sources apart that were given as objects.
    limits = [only for _, only in chain.leaves(chain.place(ops, sources)) if only is not None]
    names = (", ".join(map(repr, ops)) or "none") + (f" for the sources {limits}" if limits else "")

    def epoch_of(place: int, epoch: int) -> Runs | None:
        return (
            handover.epoch_rows[place]
            if handover and handover.cursors[place].epoch == epoch
            else None
        )

    def content(place: int, epoch: int, saved: int | None) -> int:
        table, runs = tables[place], epoch_of(place, epoch)
        if saved is not None and table.held(_all_rows(len(table)), runs, saved):
            return saved
        return fingerprints.content_of(table.fingerprint + table.grouping(), runs)

    def upgraded(state: Mapping[str, Any], identity: states.Identity) -> Mapping[str, Any]:
        state = migration.with_settings_of(state, identity, ops, following)
        return migration.upgraded(state, sources)

    for place, table in enumerate(tables):
        if len(table) <= _EAGER_ROWS:
            content(place, 0, None)
    weights = [table.weights_hash for table in tables]
    return states.Identity(plan, weights, names + following, content, upgraded)


def handover_of(
    state: Any, sources: Sequence[Source], seed: int, shuffle: bool | BlockShuffle
) -> Handover:
    """Returns where the stream of `state` stopped, in terms of today's sources."""
    with states.reading(state, "continued needs"):
        state = migration.upgraded(state, sources)
        step, settings = states.step_of(state), states.settings_of(state)
        saved = [{name: int(value) for name, value in s.items()} for s in state["sources"]]
        cursors = list(map(states.cursor_of, saved))
        hosts, lanes, epochs = (
            int(state["fingerprint"][k]) for k in ("hosts", "shuffle", "epochs")
        )
        ways = parts_and_ways(list(map(states.per_host_of, saved)), hosts, max(lanes, 1))[1]
        for entry, cursor in zip(saved, cursors, strict=True):
            if min(cursor) < 0 or not (
                max(cursor.position, cursor.head) < cursor.epoch_rows <= entry["rows"]
            ):
                raise ValueError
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
    found = [  # Only the first source ends with the epochs.
        _cursor_in(place, source, saved[place], ways[place], None if place else epochs or None)
        for place, source in enumerate(sources)
    ]
    layouts = tuple(zip((entry["repeat"] for entry in saved), ways, strict=True))
    return Handover(step, tuple(c for c, _ in found), layouts, tuple(runs for _, runs in found))


def _cursor_in(
    place: int, source: Source, saved: Mapping[str, int], ways: int, epochs: int | None
) -> tuple[Cursor, Runs | None]:
    """Checks that a source still has its saved rows, and returns its cursor and epoch's rows."""
    count, cursor = saved["rows"], states.cursor_of(saved)
    if len(source) < count:
        _refuse(place, source, f"had {count} rows, and has {len(source)}")
    for rows, epoch in growth.histories(source, count, cursor.epoch_rows, cursor.head):
        if table_of(source).held(rows, growth.within(rows, epoch), saved["content"]):
            break
    else:
        same = "with the same fields and the same groups, if any"
        _refuse(place, source, f"does not hold the {count} rows that it had, {same}")
    now = _all_rows(len(source))
    if len(source) > count:
        examples = table_of(source).examples(epoch), table_of(source).examples(rows)
        moved = cursor.after_growth(ways, count, len(source), epochs, examples)
        cursor, epoch = moved, epoch if moved == cursor else growth.led_by(rows, now)
    return cursor, growth.within(now, epoch) if cursor.has_begun else None


def _all_rows(count: int) -> Runs:
    return np.array([[0, count]])


def _refuse(place: int, source: Source, problem: str) -> NoReturn:
    raise DataError(
        f"This pipeline cannot continue the state: the data of source {place} ({name_of(source)}) "
        f"{problem}. A source may only grow, at its end or through jd.writer. Load the same data, "
        "or pass start=state['step'] to go on without keeping each source's place."
    )

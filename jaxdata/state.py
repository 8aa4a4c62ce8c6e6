"""A stream's saved state: how far it has got, and which pipeline it came from.

docs/storage.md describes the format. A state of version 2 holds only integers, in a structure that
depends on nothing but the number of sources, so that Orbax can save it beside the weights.
"""

import contextlib
import dataclasses
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxdata.errors import whole_number
from jaxdata.plan.cursors import Cursor
from jaxdata.plan.schedule import PER_HOST, STEP_LIMIT, Plan
from jaxdata.plan.shuffle import BlockShuffle

VERSION = 2
Start = int | Mapping[str, Any]
_ORDER = "the hash of the row weights, and of a carried mix's weights and batch size,"


@dataclasses.dataclass(frozen=True)
class Identity:
    """Everything that decides the batches of a stream. It writes and checks that stream's states.

    Attributes:
      plan: Which rows the stream delivers.
      contents: The fingerprint of each source.
      first_epochs: For a source that has grown, the fingerprint of the rows of its first epoch.
      row_weights: For a weighted source, a hash of its weights.
      ops: The description of all ops.
      version_1: Gives `contents` and `ops` as a state of version 1 holds them.
    """

    plan: Plan
    contents: Sequence[str]
    first_epochs: Sequence[str | None]
    row_weights: Sequence[str | None]
    ops: str
    version_1: Callable[[], tuple[Sequence[str], str]]

    def state_at(self, step: int) -> dict[str, Any]:
        """The state of a stream that has delivered the steps before `step`."""
        plan, shuffle = self.plan, self.plan.shuffle
        blocks = shuffle if isinstance(shuffle, BlockShuffle) else None
        further = [(plan.batch_size, plan.shares.weights)] if plan.form.carried else []
        order = [*further, *(self.row_weights if plan.form.weighted else ())]
        fingerprint = {
            "seed": plan.seed,
            "epochs": plan.epochs or 0,
            "shuffle": plan.lanes if shuffle else 0,
            "block": blocks.block if blocks else 0,
            "window": blocks.window if blocks else 0,
            "hosts": plan.hosts,
            "order": _hashed(repr(order)) if order else 0,
            "ops": _hashed(self.ops),
        }
        sources = []
        for place, cursor in enumerate(plan.cursors(step)):
            rows, repeat = plan.sizes[place], plan.repeats[place]
            part = self.first_epochs[place] if cursor.epoch_rows < rows else None
            carried = -1 - (cursor.turn_slots * repeat + cursor.copies)
            sources.append(
                {
                    "rows": rows,
                    "content": content_hash(self.contents[place], part),
                    "quota": carried if plan.form.carried else plan.quotas[place],
                    "repeat": repeat,
                    "per_host": PER_HOST.index(plan.per_host[place]) if plan.hosts > 1 else 0,
                    "epoch": cursor.epoch,
                    "position": cursor.position,
                    "epoch_rows": cursor.epoch_rows,
                }
            )
        return {"version": VERSION, "step": step, "fingerprint": fingerprint, "sources": sources}

    def describe(self) -> dict[str, str]:
        """The settings in words, for comparing hosts."""
        first = self.plan.first_step
        cursors = str([tuple(cursor) for cursor in self.plan.cursors(first)])
        return settings_of(self.state_at(first)) | {"ops": self.ops, "first cursors": cursors}

    def first_step(self, start: Any) -> int:
        """The step that `start` stands for. It is a number, or a state of this very pipeline."""
        first = self.plan.first_step
        if not isinstance(start, Mapping):
            step = whole_number("start", start, 0, STEP_LIMIT - 1) or first
        else:
            with reading(start, "start must be a step or"):
                step = step_of(start)
                differences = self._differences(start, max(step, first))
            if differences:
                raise ValueError(
                    f"This state is from a different pipeline: {'; '.join(differences)}. Build the "
                    "same pipeline, or use pipeline.continued(state) to go on with this one."
                )
        if step < first:
            raise ValueError(
                f"This pipeline continues a state at step {first}, so it cannot start at {step}."
            )
        return step

    def _differences(self, state: Mapping[str, Any], step: int) -> list[str]:
        own = self.state_at(step)
        saved, now = settings_of(state), settings_of(own)
        if state["version"] == 1:
            contents, ops = self.version_1()
            data = [f"{n} rows {x}" for n, x in zip(self.plan.sizes, contents, strict=True)]
            now |= {"data": ", ".join(data), "ops": ops}
            is_same_ops, is_same_place = True, self.plan.is_unshifted
        else:
            is_same_ops = state["fingerprint"]["ops"] == own["fingerprint"]["ops"]
            is_same_place = list(map(cursor_of, state["sources"])) == self.plan.cursors(step)
        found = [f"{k} was {saved.get(k)} and is {now[k]}" for k in now if saved.get(k) != now[k]]
        if not is_same_ops:
            found.append(f"ops were different, and are now {self.ops}")
        if not (found or is_same_place):
            found.append("its sources are at other places, since one of the two was continued")
        return found


@contextlib.contextmanager
def reading(state: Any, needs: str) -> Iterator[None]:
    """Refuses a state of a later version, and turns any failure to read it into a clear error."""
    if isinstance(state, Mapping) and state.get("version", VERSION) not in (1, VERSION):
        raise ValueError(
            f"The stream state has version {state['version']!r}, and this jaxdata reads up to "
            f"{VERSION}. Upgrade jaxdata."
        )
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, SyntaxError):
        raise ValueError(f"{needs} what stream.state() returned; found {state!r}.") from None


def step_of(state: Mapping[str, Any]) -> int:
    """The number of the next batch."""
    return whole_number("The state's step", state["step"], 0, STEP_LIMIT)


def cursor_of(source: Mapping[str, Any]) -> Cursor:
    """The cursor in one entry of a state's `sources`."""
    turn_slots, copies = divmod(max(-1 - int(source["quota"]), 0), int(source["repeat"]))
    epoch, position, rows = (int(source[name]) for name in ("epoch", "position", "epoch_rows"))
    return Cursor(epoch, position, rows, copies, turn_slots)


def content_hash(rows: str, epoch_rows: str | None) -> int:
    """A source's `content`, from the fingerprints of its rows and of a smaller epoch's rows."""
    return _hashed(rows + (epoch_rows or ""))


def shuffle_in_words(shuffle: bool | BlockShuffle) -> str:
    """A pipeline's `shuffle`, as `settings_of` words it."""
    if isinstance(shuffle, BlockShuffle):
        return _blocks_in_words(shuffle.block, shuffle.window, shuffle.lanes)
    return str(bool(shuffle))


def _blocks_in_words(block: int, window: int, lanes: int) -> str:
    return str([block, window]) + (f" in {lanes} lanes" if lanes > 1 else "")


def settings_of(state: Mapping[str, Any]) -> dict[str, str]:
    """The settings in a state, as version 1 words them. Only that version names the ops."""
    if state["version"] == 1:
        return {_ORDER: "0", **state["fingerprint"]}
    # A checkpoint may give the numbers back as arrays.
    own = {name: int(value) for name, value in state["fingerprint"].items()}
    sources = [{name: int(value) for name, value in s.items()} for s in state["sources"]]
    modes = ", ".join(PER_HOST[source["per_host"]] for source in sources)
    quotas = [source["quota"] for source in sources]
    blocks = _blocks_in_words(own["block"], own["window"], own["shuffle"])
    settings = {
        "data": ", ".join(f"{source['rows']} rows {source['content']:08x}" for source in sources),
        "quotas": quotas if min(quotas) >= 0 else "carried",
        "seed": own["seed"],
        "shuffle": blocks if own["block"] else bool(own["shuffle"]),
        "epochs": own["epochs"] or None,
        "repeat": [source["repeat"] for source in sources],
        "per_host": f"{modes} on {own['hosts']} hosts" if own["hosts"] > 1 else "shard",
        _ORDER: own["order"],
    }
    return {name: str(value) for name, value in settings.items()}


def _hashed(text: str) -> int:
    """31 bits, which survive a trip through JAX's int32."""
    return zlib.crc32(text.encode(errors="surrogatepass")) >> 1

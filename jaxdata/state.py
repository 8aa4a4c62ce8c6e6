"""A stream's saved state: how far it has got, and which pipeline it came from.

docs/states.md describes the format. A state holds only integers, in a structure that depends on
nothing but the number of sources, so that Orbax can save it beside the weights. That structure must
not change, since a checkpoint of an earlier version is restored into a state of today.
"""

import contextlib
import dataclasses
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from jaxdata.errors import DataError, whole_number
from jaxdata.plan.schedule import PER_HOST, STEP_LIMIT, Cursor, Plan
from jaxdata.plan.shuffle import BlockShuffle

VERSION = 3
Start = int | Mapping[str, Any]
_ORDER = "the hash of the row weights or the groups' take, and of a mix's weights and batch size,"


@dataclasses.dataclass(frozen=True)
class Identity:
    """Everything that decides the batches of a stream. It writes and checks that stream's states.

    Attributes:
      plan: Which rows the stream delivers.
      row_weights: For a weighted source, a hash of its weights.
      ops: The description of all ops.
      content: `(source number, epoch, saved hash or None) -> hash of the source's rows`. It returns
        the saved hash if that is of the same rows, which may have been stored another way.
      upgraded: Turns a state of any version into today's, given this identity.
    """

    plan: Plan
    row_weights: Sequence[str | None]
    ops: str
    content: Callable[[int, int, int | None], int]
    upgraded: Callable[[Mapping[str, Any], "Identity"], Mapping[str, Any]]

    def order(self, with_weights: bool | None = None) -> int:
        """Hashes the weights and takes that decide the rows, or returns 0 if there are none.

        A mix's weights count only if its quotas do not already tell them, unless `with_weights`
        says otherwise.
        """
        plan = self.plan
        if with_weights is None:
            with_weights = bool(plan.form.carried or plan.moves_shares)
        further: list[tuple] = [(plan.batch_size, plan.shares.weights)] if with_weights else []
        if plan.form.stepped:
            further = [("step", plan.shares.weights)]
        further += [plan.takes] * plan.form.grouped
        order = [*further, *(self.row_weights if plan.form.weighted else ())]
        return hashed(repr(order)) if order else 0

    def state_at(self, step: int) -> dict[str, Any]:
        """Returns the state of a stream that has delivered the steps before `step`."""
        plan, shuffle = self.plan, self.plan.shuffle
        blocks = shuffle if isinstance(shuffle, BlockShuffle) else None
        fingerprint = {
            "seed": plan.seed,
            "epochs": plan.epochs or 0,
            "shuffle": plan.lanes if shuffle else 0,
            "block": blocks.block if blocks else 0,
            "window": blocks.window if blocks else 0,
            "hosts": plan.hosts,
            "order": self.order(),
            "ops": hashed(self.ops),
        }
        sources = []
        for place, cursor in enumerate(plan.cursors(step)):
            rows, repeat = plan.rows[place], plan.repeats[place]
            carried = -1 - (cursor.turn_slots * repeat + cursor.copies)
            quota = plan.batch_size if plan.form.stepped else plan.quotas[place]
            mode = PER_HOST.index(plan.per_host[place]) if plan.hosts > 1 else 0
            sources.append(
                {
                    "rows": rows,
                    "content": self.content(place, cursor.epoch, None),
                    "quota": carried if plan.form.carried else quota,
                    "repeat": repeat,
                    "per_host": mode + cursor.head * len(PER_HOST),
                    "epoch": cursor.epoch,
                    "position": cursor.position,
                    "epoch_rows": cursor.epoch_rows,
                }
            )
        return {"version": VERSION, "step": step, "fingerprint": fingerprint, "sources": sources}

    def describe(self) -> dict[str, str]:
        """Returns the settings in words, for comparing hosts."""
        first = self.plan.first_step
        cursors = str([tuple(cursor) for cursor in self.plan.cursors(first)])
        return settings_of(self.state_at(first)) | {"ops": self.ops, "first cursors": cursors}

    def first_step(self, start: Any) -> int:
        """Returns the step to begin at, given a number or a state of this very pipeline."""
        first = self.plan.first_step
        if not isinstance(start, Mapping):
            step = whole_number("start", start, 0, STEP_LIMIT - 1) or first
        else:
            with reading(start, "start must be a step or"):
                step = step_of(start)
                differences = self._differences(self.upgraded(start, self), max(step, first))
            if differences:
                raise ValueError(
                    f"This state is from a different pipeline: {'; '.join(differences)}. Build the "
                    "same pipeline, or use pipeline.continued(state) to go on with this one. "
                    "If rows were changed on purpose, pass start=state['step']."
                )
        if step < first:
            raise ValueError(
                f"This pipeline continues a state at step {first}, so it cannot start at {step}."
            )
        return step

    def _differences(self, state: Mapping[str, Any], step: int) -> list[str]:
        own = self.state_at(step)
        for place, (was, source) in enumerate(zip(state["sources"], own["sources"], strict=False)):
            if was["rows"] == source["rows"]:
                source["content"] = self.content(place, source["epoch"], int(was["content"]))
        saved, now = settings_of(state), settings_of(own)
        found = [f"{k} was {saved[k]} and is {now[k]}" for k in now if saved[k] != now[k]]
        found += state.get("differences", ())
        if self.plan.form.grouped and saved["data"] != now["data"]:
            found.append("how the rows are grouped counts as data")
        if state["fingerprint"]["ops"] != own["fingerprint"]["ops"]:
            found.append(f"ops were different, and are now {self.ops}")
        is_same_place = list(map(cursor_of, state["sources"])) == self.plan.cursors(step)
        if not (found or is_same_place):
            found.append("its sources are at other places, since one of the two was continued")
        return found


@contextlib.contextmanager
def reading(state: Any, needs: str) -> Iterator[None]:
    """Refuses a state of a later version, and turns any failure to read it into a clear error."""
    if isinstance(state, Mapping) and state.get("version", VERSION) not in (1, 2, VERSION):
        raise ValueError(
            f"The stream state has version {state['version']!r}, and this jaxdata reads up to "
            f"{VERSION}. Upgrade jaxdata."
        )
    try:
        yield
    except DataError:  # The data is at fault, and not the state.
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, SyntaxError):
        raise ValueError(f"{needs} what stream.state() returned; found {state!r}.") from None


def step_of(state: Mapping[str, Any]) -> int:
    """Returns the number of the next batch."""
    return whole_number("The state's step", state["step"], 0, STEP_LIMIT)


def cursor_of(source: Mapping[str, Any]) -> Cursor:
    """Returns the cursor in one entry of a state's `sources`."""
    turn_slots, copies = divmod(max(-1 - int(source["quota"]), 0), int(source["repeat"]))
    epoch, position, rows = (int(source[name]) for name in ("epoch", "position", "epoch_rows"))
    head = int(source["per_host"]) // len(PER_HOST)
    return Cursor(epoch, position, rows, copies, turn_slots, head)


def per_host_of(source: Mapping[str, Any]) -> str:
    """Returns the `per_host` in one entry of a state's `sources`."""
    return PER_HOST[int(source["per_host"]) % len(PER_HOST)]


def shuffle_in_words(shuffle: bool | BlockShuffle) -> str:
    """Returns a pipeline's `shuffle`, as `settings_of` words it."""
    if isinstance(shuffle, BlockShuffle):
        return _blocks_in_words(shuffle.block, shuffle.window, shuffle.lanes)
    return str(bool(shuffle))


def _blocks_in_words(block: int, window: int, lanes: int) -> str:
    return str([block, window]) + (f" in {lanes} lanes" if lanes > 1 else "")


def settings_of(state: Mapping[str, Any]) -> dict[str, str]:
    """Returns the settings in a state, in words. The ops are not among them."""
    # A checkpoint may give the numbers back as arrays.
    own = {name: int(value) for name, value in state["fingerprint"].items()}
    sources = [{name: int(value) for name, value in s.items()} for s in state["sources"]]
    modes = ", ".join(map(per_host_of, sources))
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


def hashed(text: str) -> int:
    """Hashes text to 31 bits, so that the number survives being stored as JAX's int32."""
    return zlib.crc32(text.encode(errors="surrogatepass")) >> 1

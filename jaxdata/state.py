"""A stream's saved state: a count of batches, and what pipeline they came from."""

from collections.abc import Mapping
from typing import Any

from jaxdata.errors import whole_number
from jaxdata.plan.schedule import STEP_LIMIT

VERSION = 1
Fingerprint = dict[str, str]
Start = int | Mapping[str, Any]


def make_state(step: int, fingerprint: Fingerprint) -> dict[str, Any]:
    """The JSON-safe state of a stream that has delivered the steps before `step`."""
    return {"version": VERSION, "step": step, "fingerprint": dict(fingerprint)}


def first_step(start: Any, fingerprint: Fingerprint) -> int:
    """The step that `start` stands for: a number, or the state of a stream of this pipeline."""
    if not isinstance(start, Mapping):
        return whole_number("start", start, 0, STEP_LIMIT - 1)
    saved = start.get("fingerprint")
    if "version" in start and start["version"] != VERSION:
        raise ValueError(
            f"The stream state has version {start['version']!r}, and this jaxdata reads "
            f"{VERSION}. Upgrade jaxdata."
        )
    if not isinstance(saved, Mapping) or not {"version", "step"} <= start.keys():
        raise ValueError(f"start must be a step or what stream.state() returned; found {start!r}.")
    if differences := describe_differences(saved, fingerprint):
        raise ValueError(
            f"This state is from a different pipeline: {differences}. Build the same pipeline, "
            "or pass start=state['step'] to go on with the new one."
        )
    return whole_number("The state's step", start["step"], 0, STEP_LIMIT)


def describe_differences(saved: Mapping[str, str], now: Fingerprint) -> str:
    """What differs between two fingerprints, or nothing."""
    names = [name for name in now if saved.get(name) != now[name]]
    return "; ".join(f"{name} was {saved.get(name)} and is {now[name]}" for name in names)

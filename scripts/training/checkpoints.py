"""Keeps a model's state with its place in the data, through orbax."""

import os
from typing import Any

import jax
import orbax.checkpoint as ocp


def last_parameters(workdir: str) -> Any:
    """The weights in the last checkpoint, in NumPy. It changes nothing: a run may be going on."""
    if not (steps := ocp.utils.checkpoint_steps(folder := _absolute(workdir))):
        raise ValueError(f"{workdir} has no checkpoint. Train a model there with train.py first.")
    state = ocp.StandardCheckpointer().restore(f"{folder}/{max(steps)}/state")
    return jax.device_get(state["params"])


def _absolute(workdir: str) -> str:
    return workdir if "://" in workdir else os.path.abspath(workdir)


class Checkpoints:
    """The last two checkpoints in `workdir`. Without one, nothing is kept."""

    def __init__(self, workdir: str | None) -> None:
        self._manager = None
        if workdir:
            options = ocp.CheckpointManagerOptions(
                max_to_keep=2, enable_async_checkpointing=False, cleanup_tmp_directories=True
            )
            self._manager = ocp.CheckpointManager(_absolute(workdir), options=options)

    def restore(self, fresh: Any) -> tuple[Any, dict[str, Any] | None]:
        """The last saved model state, in NumPy, and its stream's state; or `fresh` and None."""
        fresh = jax.device_get(fresh)
        if not self._manager or (last := self._manager.latest_step()) is None:
            return fresh, None
        wanted = ocp.args.Composite(
            state=ocp.args.StandardRestore(fresh), stream=ocp.args.JsonRestore()
        )
        saved = self._manager.restore(last, args=wanted)
        return saved["state"], saved["stream"]

    def save(self, step: int, state: Any, stream_state: dict[str, Any]) -> None:
        """Every host calls this, with the same NumPy state."""
        if self._manager:
            stream = ocp.args.JsonSave(stream_state)
            self._manager.save(
                step, args=ocp.args.Composite(state=ocp.args.StandardSave(state), stream=stream)
            )

"""Keeps a model's state with its place in the data, through orbax."""

import os
from typing import Any

import jax
import orbax.checkpoint as ocp


class Checkpoints:
    """The last two checkpoints in `workdir`. Without one, nothing is kept."""

    def __init__(self, workdir: str | None) -> None:
        self._manager = None
        if workdir:
            options = ocp.CheckpointManagerOptions(
                max_to_keep=2, enable_async_checkpointing=False, cleanup_tmp_directories=True
            )
            self._manager = ocp.CheckpointManager(
                workdir if "://" in workdir else os.path.abspath(workdir), options=options
            )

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

    def parameters(self) -> Any:
        """The weights in the last checkpoint, in NumPy."""
        if not self._manager or (last := self._manager.latest_step()) is None:
            raise ValueError(
                "--workdir has no checkpoint. Train a model there with train.py first."
            )
        wanted = ocp.args.Composite(state=ocp.args.StandardRestore())
        return jax.device_get(self._manager.restore(last, args=wanted)["state"]["params"])

    def save(self, step: int, state: Any, stream_state: dict[str, Any]) -> None:
        """Every host calls this, with the same NumPy state."""
        if self._manager:
            stream = ocp.args.JsonSave(stream_state)
            self._manager.save(
                step, args=ocp.args.Composite(state=ocp.args.StandardSave(state), stream=stream)
            )

"""The few array functions that the plan needs beyond operators."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

Array = Any
"""An array of whichever library the backend at hand wraps."""


def _unrolled(count: int, body: Callable[..., tuple], state: tuple) -> tuple:
    for _ in range(count):
        state = body(*state)
    return state


@dataclasses.dataclass(frozen=True)
class Backend:
    """One array library, under NumPy's names."""

    asarray: Callable[..., Array]
    astype: Callable[..., Array]
    maximum: Callable[..., Array]
    minimum: Callable[..., Array]
    right_shift: Callable[..., Array]
    stack: Callable[..., Array]
    take: Callable[..., Array]
    where: Callable[..., Array]
    loop: Callable[..., tuple] = _unrolled

    @classmethod
    def like_numpy(cls, module: Any) -> "Backend":
        """Wraps `numpy` or `jax.numpy`."""
        return cls(
            asarray=module.asarray,
            astype=lambda x, dtype: x.astype(dtype),
            maximum=module.maximum,
            minimum=module.minimum,
            right_shift=module.right_shift,
            stack=module.stack,
            take=lambda table, at, axis=0: module.take(table, at, axis=axis, mode="clip"),
            where=module.where,
        )


NUMPY = Backend.like_numpy(np)

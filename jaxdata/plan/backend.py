"""A common interface to NumPy, JAX and the host's graph, so that the plan is written only once."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

Array = Any
"""An array of the library that a `Backend` wraps."""
Tables = dict[str, Array]
"""The numbers of a plan by name, which compiled code takes as arguments."""


def _unrolled(count: int, body: Callable[..., tuple], state: tuple) -> tuple:
    """Applies `body` to the state `count` times, in a Python loop."""
    for _ in range(count):
        state = body(*state)
    return state


def _erf_inv(values: np.ndarray) -> np.ndarray:
    from scipy import special  # It is slow to import, and few pipelines need it.

    return special.erfinv(values)


@dataclasses.dataclass(frozen=True)
class Backend:
    """The functions of one array library that the plan and the ops' draws need besides operators.

    They have NumPy's names and meanings, and a backend is called `xp` by convention. The additions
    are the inverse error function, and `loop(count, body, state)`, which repeats
    `state = body(*state)` `count` times. A backend may also bring a faster form of
    `shuffle.permute`.
    """

    asarray: Callable[..., Array]
    astype: Callable[..., Array]
    concatenate: Callable[..., Array]
    cos: Callable[..., Array]
    exp: Callable[..., Array]
    log: Callable[..., Array]
    max: Callable[..., Array]
    maximum: Callable[..., Array]
    minimum: Callable[..., Array]
    reshape: Callable[..., Array]
    right_shift: Callable[..., Array]
    sin: Callable[..., Array]
    stack: Callable[..., Array]
    sum: Callable[..., Array]
    take: Callable[..., Array]
    where: Callable[..., Array]
    erf_inv: Callable[..., Array] = _erf_inv
    loop: Callable[..., tuple] = _unrolled
    permute: Callable[..., Array] | None = None

    @classmethod
    def like_numpy(cls, module: Any) -> "Backend":
        """Wraps `numpy` or `jax.numpy`."""
        required = (f.name for f in dataclasses.fields(cls) if f.default is dataclasses.MISSING)
        functions = {name: getattr(module, name) for name in required}
        functions["astype"] = lambda x, dtype: x.astype(dtype)
        functions["take"] = functools.partial(module.take, axis=0, mode="clip")
        return cls(**functions)


NUMPY = Backend.like_numpy(np)

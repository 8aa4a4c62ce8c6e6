"""What an op is."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.plan.backend import Array, Backend
from jaxdata.plan.draws import Draws

Batch = dict[str, Any]
_P = ParamSpec("_P")


def _loop(count: int, body: Callable[..., tuple], state: tuple) -> tuple:
    # Two turns: few kernel launches on a GPU, yet a real loop, whose result XLA must store. Fully
    # unrolled, the shuffle is fused into the gather on the CPU and redone for every line of pixels.
    return jax.lax.fori_loop(0, count, lambda _, s: body(*s), state, unroll=count // 2)


JAX = dataclasses.replace(Backend.like_numpy(jnp), loop=_loop)


@dataclasses.dataclass(frozen=True)
class Context:
    """What an op may know about its pipeline."""

    batch_size: int
    repeats: tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Op:
    """One step of preprocessing. Exactly one of its functions is set, and tells where it can run.

    apply: in JAX, on a batch with one leading dimension.
    window: anywhere; says which pixels to copy, given the height and width.
    resample: anywhere; says which pixels to resize, given each image's uint32 height and width.
    tensorflow: in the tf.data graph, on one example.

    `num_classes` is a bound that the labels must keep to. A `custom` op may change any field.
    """

    apply: Callable[[Draws, Batch, Context], Batch] | None = None
    window: Callable[[Draws, int, int], Any] | None = None
    resample: Callable[[Draws, Array, Array], Any] | None = None
    tensorflow: Callable[[Any, Batch], Batch] | None = None
    num_classes: int | None = None
    custom: bool = False
    name: str = ""

    def __repr__(self) -> str:
        return self.name


Run = list[tuple[int, Op]]
"""Ops that are carried out as one, each with its place in the pipeline."""


def factory(make: Callable[_P, Op]) -> Callable[_P, Op]:
    """Names an op after the call that made it, and puts that name in the errors of the call.

    The name is part of a stream's fingerprint. It leaves defaults out, so that an option added
    later does not outdate saved states.
    """
    signature = inspect.signature(make)

    @functools.wraps(make)
    def named(*args: _P.args, **kwargs: _P.kwargs) -> Op:
        try:
            given = signature.bind(*args, **kwargs).arguments
            op = make(*args, **kwargs)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"ops.{make.__name__}: {error}") from None
        shown = {name: _show(value) for name, value in given.items()}
        changed = [
            f"{k}={v}" for k, v in shown.items() if v != _show(signature.parameters[k].default)
        ]
        return dataclasses.replace(op, name=f"{make.__name__}({', '.join(changed)})")

    named.is_factory = True  # type: ignore[attr-defined]
    return named


def on_image(function: Callable[[Draws, jax.Array], jax.Array]) -> Op:
    """A device op that replaces the field `image`."""
    return Op(
        apply=lambda draws, batch, _: {**batch, "image": function(draws, field(batch, "image"))}
    )


def field(batch: Batch, name: str) -> Any:
    """A field that an op cannot do without."""
    if name not in batch:
        found = [key for key in batch if not key.startswith("_")]
        raise ValueError(f"it needs the field {name!r}, and the batch has {found}.")
    return batch[name]


def require_uint8(image: jax.Array) -> None:
    """For ops that work on pixel levels."""
    if image.dtype != jnp.uint8:
        raise ValueError(f"it needs uint8 pixels, found {image.dtype}. Put it before to_float().")


def require_float(image: jax.Array) -> None:
    """For ops that work on scaled values."""
    if not jnp.issubdtype(image.dtype, jnp.floating):
        raise ValueError(f"it needs float pixels, found {image.dtype}. Put to_float() before it.")


def per_row(values: jax.Array, image: jax.Array) -> jax.Array:
    """Gives `[N]` values the dimensions to broadcast against `[N, ...]`."""
    return values.reshape(values.shape + (1,) * (image.ndim - values.ndim))


def _show(value: Any) -> str:
    """A value in a form that is the same in every process and for every way of writing it."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_show, value))})"
    if isinstance(value, float):
        return f"{value:.7g}"
    if isinstance(value, functools.partial):
        return _show(value.func)
    if isinstance(value, np.dtype):
        return value.name
    if callable(value):
        return getattr(value, "__name__", type(value).__name__)
    return repr(value) if isinstance(value, str | int | Op | None) else type(value).__name__

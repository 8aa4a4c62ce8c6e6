"""Defines what an op is: the name and arguments of a call, with the kernel that does its work.

The checks that several families of ops make of their arguments and images are here too.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np

from jaxdata.errors import number_between, whole_number
from jaxdata.plan.backend import Backend
from jaxdata.plan.draws import Draws

Batch = dict[str, Any]
_P = ParamSpec("_P")


def _loop(count: int, body: Callable[..., tuple], state: tuple) -> tuple:
    # A loop of two iterations needs few kernel launches on a GPU, and XLA must store its result.
    # Fully unrolled, the shuffle is fused into the gather on a CPU and redone for every pixel row.
    return jax.lax.fori_loop(0, count, lambda _, s: body(*s), state, unroll=count // 2)


JAX = dataclasses.replace(Backend.like_numpy(jnp), erf_inv=jax.lax.erf_inv, loop=_loop)


@dataclasses.dataclass(frozen=True)
class Context:
    """What an op may know about its pipeline.

    Attributes:
      batch_size: The number of rows in the global batch.
      repeats: How many adjacent slots an example of each source fills.
      masks: The name and the fill of each mask that follows `image`, sorted by name.
      boxes: The names of the fields of boxes that follow `image`, sorted.
      aligned: The names of the further images and maps that follow `image`, sorted.
      staying: The fields of which the user has said that they do not follow.
      unnamed: Those of the masks and boxes that follow only because the load knows what they are.
      others_stay: Whether the user has said, with `aligned=[]`, that no further field follows.
      channels_last: The fields that were loaded with a `layout`, whose axes are thus not in doubt.
    """

    batch_size: int
    repeats: tuple[int, ...]
    masks: tuple[tuple[str, int], ...] = ()
    boxes: tuple[str, ...] = ()
    aligned: tuple[str, ...] = ()
    staying: tuple[str, ...] = ()
    unnamed: tuple[str, ...] = ()
    others_stay: bool = False
    channels_last: tuple[str, ...] = ()

    @property
    def annotations(self) -> tuple[str, ...]:
        """The names of all masks, boxes and aligned fields."""
        return (*dict(self.masks), *self.boxes, *self.aligned)

    def for_field(self, name: str) -> "Context":
        """Returns the context of an op on this field. Other fields follow only `image`."""
        if name == "image":
            return self
        known = (*self.channels_last, *["image"] * (name in self.channels_last))
        return dataclasses.replace(
            self, masks=(), boxes=(), aligned=(), unnamed=(), others_stay=True, channels_last=known
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kernel:
    """The work that an op does. `ops/kernels.py` has the kinds that most ops are made of.

    Attributes:
      lists: Which of a pipeline's lists, "host" and "device", the op may be in.
      field: The field that it works on, unless `ops.on` names another.
      num_classes: A bound that the labels must stay below. The pipeline checks it when it is built.
      custom: Whether it runs a user's function, which may read and change any field.
      warps: Whether it rotates, shears or translates images, which a TPU is slow at.
      rows_together: Gives the number of adjacent rows that it combines, or None for all of them.
    """

    lists: ClassVar[tuple[str, ...]] = ("device",)
    field: str = "image"
    num_classes: int | None = None
    custom: bool = False
    warps: bool = False
    rows_together: Callable[[Context], int | None] = lambda _: 1

    @property
    def moves(self) -> bool:
        """Whether it moves pixels, so that masks and boxes have to follow."""
        return self.warps

    @property
    def pads(self) -> bool:
        """Whether its result may have pixels from outside the image, where masks get their fill."""
        return self.warps

    def apply(self, draws: Draws, batch: Batch, context: Context) -> Batch:
        """Does the work in JAX, on a batch with one leading dimension."""
        raise ValueError("it runs only on the host, and not in JAX. Use a JAX op here.")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Op:
    """One step of preprocessing, as plain data. Ops from equal calls are equal, and they pickle.

    The kernel is only derived from the call: it is made again when the op is unpickled.
    """

    make: Callable[..., "Op"]
    arguments: Mapping[str, Any]
    kernel: Kernel

    def describe(self, version: int = 2) -> str:
        """Returns the call, in the form that a stream state of this version hashes or holds.

        Defaults are left out, so that an option that is added later does not outdate saved states.
        """
        parameters = inspect.signature(self.make).parameters
        shown = {name: _show(value, version) for name, value in self.arguments.items()}
        changed = [k for k in shown if shown[k] != _show(parameters[k].default, version)]
        if changed and parameters[changed[-1]].kind is inspect.Parameter.VAR_KEYWORD:
            named = self.arguments[changed.pop()]
            shown |= {name: _show(value, version) for name, value in named.items()}
            changed += named
        return f"{self.make.__name__}({', '.join(f'{k}={shown[k]}' for k in changed)})"

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Op):
            return NotImplemented
        mine, theirs = ((op.make, op.name, _references(op.arguments)) for op in (self, other))
        return mine == theirs

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _made_again, (self.make, dict(self.arguments))

    @property
    def has_references(self) -> bool:
        """Whether an argument is a function or another object that may change."""
        return bool(_references(self.arguments))

    @property
    def exact_arguments(self) -> Hashable:
        """The arguments as a key that, unlike the description, has every digit of a number."""
        return _exact(self.arguments)

    @functools.cached_property
    def name(self) -> str:
        """What messages call the op. Nothing else may depend on it."""
        return self.describe()


def factory(make_kernel: Callable[_P, Kernel]) -> Callable[_P, Op]:
    """Turns a function that checks arguments and returns a kernel into one that returns an op."""
    signature = inspect.signature(make_kernel)

    @functools.wraps(make_kernel)
    def make(*args: _P.args, **kwargs: _P.kwargs) -> Op:
        try:
            given = signature.bind(*args, **kwargs).arguments
            kernel = make_kernel(*args, **kwargs)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"ops.{make_kernel.__name__}: {error}") from None
        # The caller may change its lists and arrays afterwards.
        return Op(make, _copied(dict(given)), kernel)

    make.is_factory = True  # type: ignore[attr-defined]
    return make


def field(batch: Mapping[str, Any], name: str) -> Any:
    """Looks up a field that an op cannot do without."""
    if name not in batch:
        found = [key for key in batch if not key.startswith("_")]
        raise ValueError(f"it needs the field {name!r}, and the batch has {found}.")
    return batch[name]


def require_uint8(image: jax.Array) -> None:
    """Raises unless the image still holds pixel values from 0 to 255."""
    if image.dtype != jnp.uint8:
        raise ValueError(f"it needs uint8 pixels, found {image.dtype}. Put it before to_float().")


def require_float(image: jax.Array) -> None:
    """Raises unless the image has been converted to floats."""
    if not jnp.issubdtype(image.dtype, jnp.floating):
        raise ValueError(f"it needs float pixels, found {image.dtype}. Put to_float() before it.")


def per_row(values: jax.Array, image: jax.Array) -> jax.Array:
    """Gives `[N]` values the dimensions to broadcast against `[N, ...]`."""
    return values.reshape(values.shape + (1,) * (image.ndim - values.ndim))


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return value.copy() if isinstance(value, list | np.ndarray) else value


def _made_again(make: Callable[..., Op], arguments: dict[str, Any]) -> Op:
    call = inspect.signature(make).bind_partial()
    call.arguments.update(arguments)
    return make(*call.args, **call.kwargs)


def _references(value: Any) -> list[Any]:
    """Finds the functions and other objects among the arguments, which a description only names."""
    if isinstance(value, Op):
        return _references(value.arguments)
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [found for item in items for found in _references(item)]
    is_plain = isinstance(value, str | int | float | range | type | np.dtype | None)
    return [] if is_plain or hasattr(value, "__array__") else [value]


def _exact(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Op):
        return value.make, value.exact_arguments
    if isinstance(value, dict | list | tuple):
        return tuple(map(_exact, value.items() if isinstance(value, dict) else value))
    if hasattr(value, "__array__") and not isinstance(value, type):
        value = np.asarray(value)
        return value.dtype.name, repr(value.tolist())
    return repr(value) if isinstance(value, float) else value, type(value)


def _show(value: Any, version: int) -> str:
    """Writes a value in a form that is the same in every process, however it was spelled."""
    # Version 1 showed only the type of a range or of another library's tensor.
    is_tensor = hasattr(value, "__array__") and not isinstance(value, type)
    if isinstance(value, np.ndarray | np.generic | jax.Array) or (
        version > 1 and (is_tensor or isinstance(value, range))
    ):
        value = np.asarray(value).tolist()
    if isinstance(value, list | tuple):
        return f"({', '.join(_show(item, version) for item in value)})"
    if isinstance(value, float):
        return f"{value:.7g}"
    if isinstance(value, functools.partial):
        return _show(value.func, version)
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, Op):
        return value.describe(version)
    if callable(value):
        return getattr(value, "__name__", type(value).__name__)
    return repr(value) if isinstance(value, str | int | None) else type(value).__name__


def least_and_most(name: str, pair: Any, low: float, high: float) -> tuple[float, float]:
    """Returns `pair` as (minimum, maximum). Raises unless both are from `low` to `high`."""
    ends = [number_between(name, end, low, high) for end in np.ravel(pair).tolist()]
    if len(ends) != 2 or ends[0] > ends[1]:
        raise ValueError(f"{name} must be (least, most), found {pair!r}.")
    return ends[0], ends[1]


def pixel_values(fill: int | Sequence[int]) -> tuple[int, ...]:
    """Checks a `fill` argument, which is one pixel value or one for each channel."""
    return tuple(whole_number("fill", value, 0, 255) for value in np.atleast_1d(fill).tolist())


def field_names(argument: str, names: Any) -> tuple[str, ...]:
    """Checks a list of fields that go with the image, and sorts it."""
    is_list = isinstance(names, Sequence) and not isinstance(names, str)
    if not is_list or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{argument} must be a list of field names, found {names!r}.")
    for name in names:
        if name == "image" or name.startswith("_"):
            raise ValueError(
                f"{argument}= names the fields that follow the image, so it cannot have {name!r}."
            )
    return tuple(sorted(names))

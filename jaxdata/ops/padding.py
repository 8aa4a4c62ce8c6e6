"""Defines `pad_to`, which turns rows that vary in length into rows of one length."""

import dataclasses

import numpy as np

from jaxdata.data.columns import FieldSpec, RowSpec, as_bytes
from jaxdata.errors import whole_number
from jaxdata.ops.base import Batch, Kernel, factory


@dataclasses.dataclass(frozen=True)
class PadTo(Kernel):
    """Pads a field as it is read, so no other op ever sees it unpadded."""

    lists = ("host",)
    length: int
    fill: float

    @property
    def length_field(self) -> str:
        """The name of the field that gets each row's length."""
        return f"{self.field}_length"

    def result_spec(self, spec: FieldSpec) -> RowSpec:
        """Describes the padded field and its lengths, given the field as it is stored."""
        is_string = spec.dtype.kind in "US"
        if is_string == bool(spec.shape) or None in spec.shape[1:]:
            raise ValueError(
                f"it pads lists of numbers, text and bytes, but {self.field!r} is {spec}. "
                "Resize images, and turn a list of texts into numbers with ops.numpy."
            )
        dtype = np.dtype(np.uint8) if is_string else spec.dtype
        if dtype.kind in "iub":
            low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            if not (low <= self.fill <= high and self.fill == int(self.fill)):
                raise ValueError(f"fill={self.fill} does not fit {self.field!r}, which is {dtype}.")
        return {
            self.field: FieldSpec((self.length, *spec.shape[1:]), dtype),
            self.length_field: FieldSpec((), np.dtype(np.int32)),
        }

    def pad(self, rows: np.ndarray, spec: FieldSpec) -> Batch:
        """Pads the `[N]` rows of a field in NumPy, as the graph's C kernel does."""
        shape, dtype = self.result_spec(spec)[self.field]
        padded = np.full((len(rows), *shape), self.fill, dtype)
        lengths = np.empty(len(rows), np.int32)
        for place, row in enumerate(rows):
            items = row if spec.shape else np.frombuffer(as_bytes(row), np.uint8)
            padded[place, : len(items)], lengths[place] = items[: self.length], len(items)
        return {self.field: padded, self.length_field: lengths}


@factory
def pad_to(field: str, length: int, *, fill: float = 0) -> Kernel:
    """Gives a ragged field one length, so that it can go to a device.

    A longer row is cut to `length`, and the pipeline warns of that when it is built. Text and
    bytes become their bytes, in UTF-8, as uint8.

    Args:
      field: A field of lists `[?, ...]`, text or bytes.
      length: The length of every row afterwards.
      fill: The value to pad with.

    Returns:
      An op for `host`. It makes the field `[length, ...]`, and adds the int32 field
      `<field>_length`, with the length that the row had before it was padded or cut.

    >>> import jaxdata as jd
    >>> data = jd.from_arrays(tokens=[[5, 6, 7], [8]])
    >>> padded = jd.Pipeline(data, batch_size=2, shuffle=False, host=[pad_to("tokens", 4)])
    >>> batch = padded.batch_at(0)
    >>> batch["tokens"].tolist(), batch["tokens_length"].tolist()
    ([[5, 6, 7, 0], [8, 0, 0, 0]], [3, 1])
    """
    if not isinstance(field, str):
        raise TypeError(f"field must be the name of a field, found {field!r}.")
    if isinstance(fill, str | bytes) or not hasattr(fill, "__float__"):
        raise TypeError(f"fill must be a number, found {fill!r}.")
    return PadTo(whole_number("length", length, 1, 2**24), np.asarray(fill).item(), field=field)

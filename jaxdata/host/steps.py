"""The steps that the host's work is compiled to. They are descriptions, and run nothing.

A read step makes a field of the batch from the sources. The other steps then change the batch,
in order. Each step has the `spec` of what it makes. For an op on a view, that is one copy.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, cast

from jaxdata.data.columns import FieldSpec, RowSpec
from jaxdata.ops.chain import Placed
from jaxdata.ops.sharing import shared


@dataclasses.dataclass(frozen=True, eq=False)
class CopyWindow:
    """Pads, crops and flips a field whose images have the height and width `size`."""

    op: Placed
    size: tuple[int, int]
    spec: FieldSpec


@dataclasses.dataclass(frozen=True, eq=False)
class Resample:
    """Resizes a field whose images have the height and width `size`."""

    op: Placed
    size: tuple[int, int]
    spec: FieldSpec


@dataclasses.dataclass(frozen=True, eq=False)
class Transform:
    """Carries out a pixel op's instructions, which are `words` numbers for each image."""

    op: Placed
    words: int
    spec: FieldSpec


ImageChange = CopyWindow | Resample | Transform
"""The steps that run a built-in op on images that are already in the batch."""


@dataclasses.dataclass(frozen=True, eq=False)
class MapExamples:
    """Runs a user's TensorFlow function on each example."""

    op: Placed
    spec: RowSpec


@dataclasses.dataclass(frozen=True, eq=False)
class Spread:
    """Replaces a field by views, with `counts[name]` equal copies in each.

    A count is 1 if the view's next step can make all of its copies from one image.
    """

    field: str
    counts: dict[str, int]


@dataclasses.dataclass(frozen=True, eq=False)
class ForSource:
    """Runs steps on the whole batch, and keeps their results in the rows of one source."""

    source: int
    steps: tuple["Change", ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Gather:
    """Reads a dense field. A `window` is applied in the same copy, enlarged by `scale`."""

    field: str
    spec: FieldSpec
    window: CopyWindow | None = None
    scale: int = 1


@dataclasses.dataclass(frozen=True, eq=False)
class Resized:
    """A field that `Decode` makes, with images of `spec`. `resizes` has the op for each source.

    `copies` is the view's count, or 0 for a field that is no view.
    """

    field: str
    resizes: tuple[Placed, ...]
    spec: FieldSpec
    copies: int = 0

    @property
    def row(self) -> FieldSpec:
        """What the field holds in each row."""
        return with_copies(self.spec, self.copies)


@dataclasses.dataclass(frozen=True, eq=False)
class Decode:
    """Reads images of any size, decodes once what all their boxes need, and resizes each box."""

    field: str
    results: tuple[Resized, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Pad:
    """Reads a ragged field, padded to one length, and each row's length."""

    field: str
    op: Placed
    spec: FieldSpec


@dataclasses.dataclass(frozen=True, eq=False)
class DecodeFollower:
    """Reads a mask or an aligned field of any size, and resizes it as `leader` does the images.

    Without a leader, the images are arrays of one size, and the field is only decoded.

    Attributes:
      fill: The fill of a mask, or None for an aligned field.
      scale: How many times as large as the image the field is.
      as_images: For a field of RGB images, the step that decodes them by the leader's boxes.
    """

    field: str
    leader: Decode | None
    spec: FieldSpec
    fill: int | None
    scale: int = 1
    as_images: Decode | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class ClipBoxes:
    """Clips fields of boxes to the image, and marks which of their boxes are valid."""

    boxes: tuple[str, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Follow:
    """Moves masks, boxes and aligned fields by the table that moves the image in `leader`.

    Each mask comes with its fill, and each aligned field with its scale. It also adds the
    `size_field` of a resize that has one. `has_floats` says whether it computes any.
    """

    leader: Decode | ImageChange
    masks: tuple[tuple[str, int], ...]
    boxes: tuple[str, ...]
    size_field: str | None
    aligned: tuple[tuple[str, int], ...] = ()
    has_floats: bool = False


def with_copies(spec: FieldSpec, copies: int) -> FieldSpec:
    """Returns the row of a view that has `copies` of `spec`. With 0, there is no view."""
    return FieldSpec((copies, *spec.shape), spec.dtype) if copies else spec


def one_copy(spec: FieldSpec, copies: int) -> FieldSpec:
    """Describes one copy in the row of a view. It undoes `with_copies`."""
    return FieldSpec(spec.shape[1:], spec.dtype) if copies else spec


Read = Gather | Decode | DecodeFollower | Pad
Change = ImageChange | MapExamples | Spread | ClipBoxes | Follow | ForSource


class _Compiling:
    """A dataclass that keeps the code which has been compiled from it."""

    def compiled(self, make: Callable[..., Any], *arguments: Hashable) -> Any:
        """Returns `make(self, *arguments)`, which is called only once for equal work."""
        if (key := (make, arguments)) not in self._own:
            work = dataclasses.replace(cast(Any, self))  # The result must not keep `_own` alive.
            self._own[key] = shared((work, key), lambda: make(work, *arguments))
        return self._own[key]

    @functools.cached_property
    def _own(self) -> dict[Hashable, Any]:
        return {}


@dataclasses.dataclass(frozen=True, eq=False)
class Work(_Compiling):
    """All that decides a tf.data graph. It holds no source, so equal pipelines share one graph.

    Attributes:
      reads: The steps that read fields.
      changes: The steps that then change them.
      spec: A row as the graph delivers it.
      foreign: The fields that have images which TensorFlow may have to decode.
      threads: How many threads share the work.
      idle: Whether to leave out the work that is spread over the threads, and deliver batches of
        arbitrary bytes. What remains is what a benchmark counts as serial.
    """

    reads: tuple[Read, ...]
    changes: tuple[Change, ...]
    spec: RowSpec
    foreign: frozenset[str]
    threads: int
    idle: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class WorkBySource(_Compiling):
    """The graph in which a batch of the source `n` gets the work `works[choices[n]]`."""

    works: tuple[Work, ...]
    choices: tuple[int, ...]
    threads: int


def all_changes(steps: Sequence[Change]) -> Iterator[Change]:
    """Yields the steps in order, with those within a `ForSource` in its place."""
    for step in steps:
        if isinstance(step, ForSource):
            yield from all_changes(step.steps)
        else:
            yield step

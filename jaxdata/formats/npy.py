"""NumPy's `.npy` files, mapped in place. Each has one array, so labels and masks lie in others."""

import collections
import dataclasses
import io
import math
import re
import tokenize
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import ml_dtypes
import numpy as np

from jaxdata.data.columns import FieldSpec, is_number
from jaxdata.data.source import Source, noted, replaced
from jaxdata.errors import DataError
from jaxdata.formats import shards
from jaxdata.formats.arrays import samples
from jaxdata.formats.arrays.conversion import Layout, arranged
from jaxdata.formats.arrays.parts import Part, Request, joined
from jaxdata.formats.discovery import sniff
from jaxdata.formats.discovery.folders import split_role
from jaxdata.formats.discovery.paths import PathSpec, expand
from jaxdata.formats.meaning import Numbering, Origin
from jaxdata.formats.options import is_array
from jaxdata.formats.protocol import USUAL, Format, checked_fields
from jaxdata.formats.shard_names import form_of, words_of
from jaxdata.io import data_files
from jaxdata.io.byte_stores import MappedFile
from jaxdata.io.fetched import remote_array

LABELS = "labels.npy"
KEY = "array"
"""What messages call the one array of a file."""
# The files of CIFAR-10-C and its kin all hold the same images, each with another corruption.
_CORRUPTION = re.compile(
    r"\w+_(noise|blur)|snow|frost|fog|brightness|contrast|elastic_transform|pixelate"
    r"|jpeg_compression|spatter|saturate"
)
# The words in which the names of images, their labels and their masks differ.
_ROLE = re.compile(
    r"[xy]|data|cls|class(es)?|(image|img|input|sample|feature|latent|embedding|label|target|mask)s?"
)


class Header(NamedTuple):
    """What a `.npy` header says, and its own size in bytes."""

    shape: tuple[int, ...]
    fortran: bool
    dtype: np.dtype
    size: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def check(self, name: str, available: int) -> None:
        """Raises unless `available` bytes hold this header and its numbers."""
        if not (is_number(self.dtype) or (self.dtype.kind in "US" and self.dtype.itemsize)):
            raise DataError(
                f"{name} has dtype {self.dtype}, and only arrays of numbers or strings are read "
                "(never pickled objects). Save it again as one such array."
            )
        if min(self.shape, default=0) < 0 or available < self.size + self.nbytes:
            raise DataError(
                f"{name} is cut off: shape {self.shape} needs {self.size + self.nbytes} bytes, "
                f"found {available}. Copy or write the file again."
            )

    def view(self, data: np.ndarray) -> np.ndarray:
        """The array in the bytes that follow the header."""
        flat = data[: self.nbytes].view(self.dtype)
        return flat.reshape(self.shape, order="F" if self.fortran else "C")


def reader(path: Path) -> Callable[[Header, int, bool], Any]:
    """Returns `read(header, start, by_range)`, which gives the array of a header at `start`.

    A local file is mapped. Of a remote one, wide rows are read by range, and with `by_range` narrow
    ones too; the rest is copied.
    """
    if isinstance(file := data_files.of(path), data_files.LocalFile):
        whole = MappedFile(path).bytes_from(0)
        return lambda header, start, by_range: header.view(whole[start + header.size :])

    def read(header: Header, start: int, by_range: bool) -> Any:
        shape, fortran, dtype, size = header
        has_rows = len(shape) > 1 and not fortran and is_number(dtype)
        row_bytes = math.inf if by_range else header.nbytes / max(*shape[:1], 1, 1)
        shape = shape[::-1] if fortran else shape
        array: Any = remote_array(file, start + size, shape, dtype, row_bytes if has_rows else None)
        return np.transpose(array) if fortran else array

    return read


def read_header(name: str, file: IO[bytes]) -> Header:
    """Reads from the start of a `.npy` file up to its data."""
    try:
        short = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if short else np.lib.format.read_array_header_2_0
        shape, fortran, dtype = read(file)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
        raise DataError(f"{name} is cut off or not NumPy data ({error}). Write it again.") from None
    return Header(shape, fortran, stored_dtype(dtype), file.tell())


def stored_dtype(dtype: np.dtype) -> np.dtype:
    """Files have no name for bfloat16, so NumPy and h5py write it as two untyped bytes."""
    return np.dtype(ml_dtypes.bfloat16) if dtype == np.dtype("V2") else dtype


def parse(name: str, file: io.BytesIO) -> np.ndarray:
    """The array of a `.npy` file that is in memory."""
    header = read_header(name, file)
    header.check(name, len(file.getvalue()))
    return header.view(np.frombuffer(file.read(), np.uint8))


def parse_sample(name: str, data: bytes) -> dict[str, np.ndarray]:
    """The array of a file that holds one sample, under `KEY`."""
    return {KEY: parse(name, io.BytesIO(data))}


def specs(path: Path) -> samples.Specs:
    """Describes the array of a file without reading it."""
    with data_files.of(path).open() as opened:
        header = read_header(str(path), opened)
    return {KEY: FieldSpec(header.shape, header.dtype)}


def map_array(path: Path, *, by_range: bool = False) -> Any:
    """The array in a `.npy` file. `reader` explains `by_range`."""
    file = data_files.of(sniff.existing(path))
    with file.open() as opened:
        header = read_header(str(path), opened)
    header.check(str(path), file.size)
    return reader(path)(header, 0, by_range)


def recognises(path: Path) -> bool:
    named = path.is_file() and path.suffix.lower() == ".npy"
    return named or sniff.head(path).startswith(b"\x93NUMPY")


def load(
    paths: Sequence[Path],
    split: str | None,
    *,
    labels: Any = None,
    image_key: str | None = "image",
    fields: Sequence[str] | None = None,
    masks: PathSpec | Literal[False] | None = None,
    layout: Layout | None = None,
    numbering: Numbering,
    bits: int | None = None,
    background: Any = USUAL,
    sample_per_file: bool | None = None,
) -> Source:
    """Joins files of one array each. That is the image, or else the field that `fields` names."""
    request = Request(**{k: x for k, x in locals().items() if k not in ("paths", "labels")})
    found = Found.among(paths, labels, masks)
    if sample_per_file is None and len(found.data) > 1:
        request = dataclasses.replace(request, sample_per_file=found.labels_each_file())
    if not samples.are_samples(found.data, specs, request):
        return of_parts(found.data, found, request)
    title, (split, chosen) = sniff.title(found.data), samples.chosen(found.data, request)
    part = part_of(title, stacked(samples.Files.at(title, chosen)), request)
    if found.masks:
        part.fields["mask"], part.masks = stacked(samples.Files.at(title, found.masks)), ["mask"]
    return noted(found.of_samples(part, chosen, request), split=split)


def stacked(files: samples.Files) -> Any:
    """The arrays of files that each hold one sample."""
    return samples.Stacked(files, parse_sample).read(KEY)


def part_of(name: str, array: Any, request: Request) -> Part:
    """Gives the one array of some files its field."""
    names = [] if request.fields is None else checked_fields(name, request.fields, None)
    if request.image_key not in (USUAL, "image", None) or len(names) > (request.image_key is None):
        raise DataError(
            f"{name} holds one array without a name. Load it as the image, or under another name "
            "with image_key=None and fields=['latent']. Add other files with source.with_fields."
        )
    field = next(iter(names), "features") if request.image_key is None else "image"
    return Part(name, {field: array}, request.layout)


class _LabelFile(Origin):
    """A file of labels has no key that `fields=` could name."""

    @property
    def as_field(self) -> str:
        return "labels=False, and add it with source.with_fields(target=np.load(file))"


class Found(NamedTuple):
    """The files that a load has met, sorted by what they hold.

    Attributes:
      data: The files of images or features.
      labels: The files that `labels=` names or, without that option, that look like labels.
      masks: The files that `masks=` names.
      given: The option `labels`, which may be an array, or False for no labels.
      company: All that were met and are not data, whether they are used or not.
    """

    data: list[Path]
    labels: list[Path]
    masks: list[Path]
    given: Any
    company: set[Path]

    @classmethod
    def among(cls, paths: Sequence[Path], labels: Any, masks: Any) -> "Found":
        """Tells the files apart, since a folder or a glob often has all kinds."""
        is_named = not (labels is None or labels is False or is_array(labels))
        named, of_masks = expand(labels) if is_named else [], expand(masks) if masks else []
        names, taken = {x.name for x in named + of_masks}, {x.resolve() for x in named + of_masks}
        rest = [x for x in paths if not (x.name in names and x.resolve() in taken)] or list(paths)
        met = _label_files(rest)
        data = [path for path in rest if path not in met]
        files = list(met) if labels is None else named
        return cls(data, files, of_masks, labels, set(paths) - set(data))

    def labels_each_file(self) -> bool | None:
        """Whether there is a label for each file, and not for each row. None if both may be so."""
        if not (self.labels or is_array(self.given)):
            return None
        shape = specs(self.data[0])[KEY].shape
        labels = specs(self.labels[0])[KEY].shape if self.labels else (len(self.given),)
        if len(self.labels) > 1:
            return labels in ((), (1,)) and labels != shape[:1]
        if labels[:1] != (len(self.data),):
            return False
        return None if shape[:1] in ((1,), labels[:1]) or len(shape) > 3 else True

    def labels_of(self, title: str, chosen: Sequence[Path]) -> list[Path]:
        """The label files of some of the data. Files that may or may not be theirs are an error."""
        if self.given is not None or not self.labels:
            return self.labels
        twins = _twins(self.data, self.labels)
        if own := _own(title, chosen, twins, "labels"):
            return own
        others, loose = set(self.data) - set(chosen), set(self.labels) - set(twins.values())
        homes = {folder for home in {x.parent for x in chosen} for folder in (home, *home.parents)}
        roles = {None, *(split_role(x.name) or split_role(x.parent.name) for x in chosen)}
        near = sorted(x for x in loose if x.parent in homes and split_role(x.name) in roles)
        near = near or ([] if others else sorted(loose))
        folders = {file.parent for file in near}
        rivals = [path for path in others if not folders.isdisjoint(path.parents)]
        is_split = any(split_role(x.name) or split_role(x.parent.name) for x in (*chosen, *rivals))
        if any(file.name != LABELS for file in near) or (rivals and is_split):
            raise _unnamed(title, "labels", near, chosen[0])
        return near if len(near) < 2 else [path.with_name(LABELS) for path in chosen]

    def of_samples(self, part: Part, chosen: Sequence[Path], request: Request) -> Source:
        """Gives stacked samples their labels, from one file for all or from one for each."""
        if len(files := self.labels_of(part.name, chosen)) < 2:
            return self.joined([part], files, request)
        part.labels = stacked(samples.Files.at(part.name, files))
        part.origin = _LabelFile(sniff.title(files), KEY)
        return joined([part], request)

    def joined(self, parts: list[Part], files: list[Path], request: Request) -> Source:
        """Joins parts, with the labels of these files or of the array that was given."""
        for part, (file, labels) in zip(parts, _for_each(parts, "labels", files), strict=False):
            part.labels, part.origin = labels, _LabelFile(file, KEY)
            part.name += f" with {file}"
        if not is_array(self.given):
            return joined(parts, request)
        source = joined(parts, dataclasses.replace(request, numbering=Numbering()))
        labels = np.asarray(self.given)
        if labels.ndim == 2 and labels.dtype.kind in "fV" and labels.shape[1] > 1:
            return source.with_fields(label=labels)  # Soft labels stay as they are.
        numbers, names = request.numbering.labels(_LabelFile(parts[0].name, "labels="), labels)
        return replaced(source.with_fields(label=numbers), class_names=names)


def of_parts(paths: Sequence[Path], found: Found, request: Request) -> Source:
    """Joins files that each hold many rows. `paths` are `found.data`, or the folder of those."""
    title, like_masks = sniff.title(paths), {x for x in found.data if "mask" in x.name.lower()}
    masks = _twins([x for x in found.data if x not in like_masks], like_masks)
    like_masks = set(masks.values())
    company = [*found.company, *like_masks]
    found = found._replace(data=[path for path in found.data if path not in like_masks])
    data, paths = found.data, [path for path in paths if path not in like_masks]
    is_named = found.given is not None and len(found.labels) == 1 and not paths[0].is_dir()
    may_share = (
        (is_named or any(_CORRUPTION.fullmatch(path.stem) for path in data))
        and len({form_of(path.name) for path in data}) > 1
        and not any(split_role(path.name) for path in data)
        and len({path.parent for path in data}) == 1
    )
    paths = [Path(path) for path in data] if may_share else paths
    split, data = shards.of_split(paths, request.split, lambda folder: found.data, company=company)
    if request.masks is None and (own := _own(title, data, masks, "masks")):
        raise _unnamed(title, "masks", own, data[0])
    by_range = request.image_key is not None
    arrays = data_files.each(lambda path: map_array(path, by_range=by_range), data)
    parts = [part_of(str(path), x, request) for path, x in zip(data, arrays, strict=True)]
    for part, (_, values) in zip(parts, _for_each(parts, "masks", found.masks), strict=False):
        part.fields["mask"], part.masks = values, ["mask"]
    files = found.labels_of(title, data)
    if len(files) == 1 < len(parts) and specs(files[0])[KEY].shape[:1] == (_rows(parts[0]),):
        # A numbered file, such as label-0.npy, has the labels of one part and not of each.
        if not (may_share or files[0].stem[-1:].isdigit()):
            raise DataError(
                f"{files[0]} has {_rows(parts[0])} labels, as many as one of the {len(parts)} "
                f"parts of {title}. Give a file for each part, or one for all rows. If every part "
                f"has these same labels, pass labels=[{data_files.location_of(files[0])!r}] * "
                f"{len(parts)}."
            )
        files = files * (len(parts) if may_share else 1)
    return noted(found.joined(parts, files, request), split=split)


def _label_files(paths: Sequence[Path]) -> dict[Path, None]:
    """The files that hold the labels of the others, going by their names and their shapes."""
    named, data = collections.defaultdict(list), []
    for path in paths:
        if samples.LABEL.search(path.stem) or path.parent.name.lower().endswith("labels"):
            named[path.parent, form_of(path.name)].append(path)
        else:
            data.append(path)

    def are_labels(like: list[Path]) -> bool:
        if like[0].name == LABELS or not data:
            return like[0].name == LABELS and len(like) < len(paths)
        shape, other = (specs(path)[KEY].shape for path in (like[0], data[0]))
        is_like_data = len(shape) == len(other) and shape[1:] == other[1:]
        return len(shape) < 3 and not (is_like_data or samples.is_mask_of(shape, other))

    return dict.fromkeys(path for like in filter(are_labels, named.values()) for path in like)


def _twins(data: Iterable[Path], others: Collection[Path]) -> dict[Path, Path]:
    """Pairs files whose paths differ only in their role, as `x_train.npy` and `y_train.npy` do."""

    def rest(path: Path) -> tuple[str, ...]:
        return tuple(word for word in words_of(str(path)) if not _ROLE.fullmatch(word))

    alike = collections.defaultdict(list)
    for path in others:
        alike[rest(path)].append(path)
    pairs = ((path, alike.get(rest(path), ())) for path in (data if others else ()))
    return {path: found[0] for path, found in pairs if len(found) == 1}


def _own(title: str, chosen: Sequence[Path], twins: Mapping[Path, Path], option: str) -> list[Path]:
    """The twin of each chosen file, or nothing if none has one."""
    own = [twins[path] for path in chosen if path in twins]
    if 0 < len(own) < len(chosen):
        lacking = next(path for path in chosen if path not in twins)
        raise DataError(
            f"{title}: {lacking.name} has no file of {option} such as {own[0].name}. Write it or, "
            f"for no {option}, pass {option}=False."
        )
    return own


def _unnamed(title: str, option: str, files: Sequence[Path], data: Path) -> DataError:
    names = list(map(data_files.location_of, files))
    return DataError(
        f"{title}: {names[0]} may have the {option} of {data.name}. To use it, pass "
        f"{option}={names if names[1:] else names[0]!r}. For no {option}, pass {option}=False."
    )


def _rows(part: Part) -> int:
    field, array = next(iter(part.fields.items()))
    return (*np.shape(arranged(part.name, array, part.layout if field == "image" else None)), 1)[0]


def _for_each(parts: list[Part], option: str, files: list[Path]) -> list[tuple[Path, Any]]:
    """Each part's array from a file of its own, or its cut of one file for all rows."""
    if len(files) == 1 < len(parts):
        ends = np.cumsum(list(map(_rows, parts)))[:-1]
        return [(files[0], cut) for cut in np.split(np.atleast_1d(map_array(files[0])), ends)]
    if files and len(files) != len(parts):
        raise DataError(
            f"{parts[0].name}: {option}= names {len(files)} files for {len(parts)} of images. "
            "Give one for each, or one for all rows."
        )
    return [(file, map_array(file, by_range=option == "masks")) for file in files]


FORMAT = Format("npy", recognises, load, rank=15, joins_paths=True, streams=True)

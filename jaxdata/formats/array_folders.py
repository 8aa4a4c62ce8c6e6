"""Folders and zips of array files: the parts of a larger array, or one file for each sample.

Parts follow the rules of shards. Samples follow those of image folders, so their labels come from
class folders or from a file such as EDM2's dataset.json.
"""

import contextlib
import dataclasses
import os
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxdata.codecs.checksums import row_checksums
from jaxdata.data.columns import FieldSpec
from jaxdata.data.dense import Dense
from jaxdata.data.source import Source, noted, table_of
from jaxdata.errors import DataError
from jaxdata.formats import npy, npz, safetensors, zips
from jaxdata.formats.arrays import samples
from jaxdata.formats.arrays.conversion import Layout
from jaxdata.formats.arrays.parts import Part, Request, joined
from jaxdata.formats.discovery.folders import Folder, split_role
from jaxdata.formats.folder import label_tables, labelling, nearby
from jaxdata.formats.folder import layout as folder_layout
from jaxdata.formats.folder.advice import some
from jaxdata.formats.folder.folder_options import Options
from jaxdata.formats.meaning import Numbering
from jaxdata.formats.options import is_array
from jaxdata.formats.protocol import USUAL, Format, checked_fields
from jaxdata.formats.readers.text_rows import Column
from jaxdata.storage import cache, data_files
from jaxdata.storage.byte_stores import MappedFile
from jaxdata.storage.names import natural
from jaxdata.storage.writer import Writer

_PARSERS: dict[str, samples.Parse] = {
    ".npy": npy.parse_sample,
    ".npz": npz.parse,
    ".safetensors": safetensors.parse,
}
_SUFFIXES = tuple(_PARSERS)
_KEYED = {".npz": npz.KEYED, ".safetensors": safetensors.KEYED}
_TAIL_BYTES = 1 << 14


def recognises(path: Path) -> bool:
    """A tree with any image file in it is one of images, whose arrays are masks or labels."""
    if path.is_dir():
        has_arrays = False
        with contextlib.suppress(PermissionError):
            for folder in Folder.on_disk(path).walk():
                if folder.images:
                    return False
                has_arrays = has_arrays or any(map(_is_array_file, folder.files))
        return has_arrays
    if not zips.recognises(path):
        return False
    # A zip ends in its list of names, and parsing all of that takes seconds if it is long.
    file = data_files.of(path)
    tail = file.read(max(file.size - _TAIL_BYTES, 0), file.size).lower()
    if not any(suffix.encode() in tail for suffix in _SUFFIXES):
        return False
    with npz.opened(path) as archive:
        tree = Folder.of_names(path, archive.namelist())
    files = (name for folder in tree.walk() for name in folder.files)
    return not tree.holds_images and any(map(_is_array_file, files))


def _is_array_file(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def load(
    path: Path,
    split: str | None,
    *,
    image_key: str | None = USUAL,
    label_key: str | None = USUAL,
    fields: Sequence[str] | None = None,
    masks: Any = None,
    layout: Layout | None = None,
    numbering: Numbering,
    bits: int | None = None,
    background: Any = USUAL,
    sample_per_file: bool | None = None,
    labels: Any = None,
    first_classes: int | None = None,
    file_column: Column | None = None,
    label_column: Column | None = None,
    order: str | None = None,
    encoding: str = "utf-8",
    skip_unlisted: bool = False,
    skip_types: Sequence[str] = (),
) -> Source:
    given = dict(locals())
    request = Request(
        **{field.name: given.pop(field.name) for field in dataclasses.fields(Request)}
    )
    with contextlib.nullcontext() if path.is_dir() else npz.opened(path) as archive:
        tree = _Tree.of(path, archive)
        reading = _Reading(tree, request, given)
        return reading.of_samples() if reading.are_samples() else reading.of_parts()


class _Tree(NamedTuple):
    """A folder or a zip. `members` has all its files, by their paths within it."""

    root: Folder
    members: dict[str, zipfile.ZipInfo | None]
    archive: zipfile.ZipFile | None

    @classmethod
    def of(cls, path: Path, archive: zipfile.ZipFile | None) -> "_Tree":
        if archive is None:
            root = Folder.on_disk(path, _SUFFIXES)
            starts = {x: _within(path, x.path) for x in root.walk()}
            return cls(
                root, {start + k: None for x, start in starts.items() for k in x.files}, None
            )
        zips.refuse_bomb(path, archive, data_files.of(path).size)
        members: Any = {zips.plain(info.filename): info for info in archive.infolist()}
        root = Folder.of_names(path, members, _SUFFIXES, lambda name: archive.read(members[name]))
        return cls(root, members, archive)

    def files(self, names: Sequence[str]) -> samples.Files:
        """Describes some of the members."""
        path, archive = self.root.path, self.archive
        title = data_files.location_of(path)
        if archive is None:
            return samples.Files.at(title, [path / name for name in names])
        infos: Any = [self.members[name] for name in names]
        sizes, shown = [x.file_size for x in infos], [f"{title}/{name}" for name in names]
        version = [title, names, sizes, [x.CRC for x in infos]]
        return samples.Files(title, shown, sizes, lambda n: _read(archive, infos[n]), version)

    def read_table(self, name: str) -> bytes:
        """The content of a member that describes the samples."""
        files = self.files([name])
        label_tables.check_size(self.root.path / name, files.sizes[0])
        return files.read(0)


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    with archive.open(member) as file:
        return file.read(member.file_size + 1)  # With a size, it is not inflated beyond that.


def _within(root: Path, folder: Path) -> str:
    return "".join(f"{step}/" for step in folder.relative_to(root).parts)


class _Reading:
    """One load. `given` has the arguments that only folders and zips take."""

    def __init__(self, tree: _Tree, request: Request, given: dict[str, Any]) -> None:
        self.tree, self.request, self.given = tree, request, given
        self.path, self.labels = tree.root.path, given["labels"]
        self.title = data_files.location_of(self.path)
        names = tree.root.paths()
        ends = [os.path.splitext(name)[1].lower() for name in names]
        self.suffix = max(_SUFFIXES, key=ends.count)
        self.names = [name for name, end in zip(names, ends, strict=True) if end == self.suffix]
        is_file = isinstance(self.labels, str | os.PathLike)
        self.has_table = is_file and not os.fspath(self.labels).lower().endswith(".npy")
        self.found = npy.Found([], [], [], self.labels)
        self.paths = (
            [] if tree.archive else [self.path / x for x in sorted(self.names, key=natural)]
        )
        if self.suffix == ".npy" and not tree.archive:
            labels = False if self.has_table else self.labels
            self.found = npy.Found.among(self.paths, labels, None)
            if len(self.found.data) < len(self.paths):
                data = set(self.found.data)
                self.names = [name for name in self.names if self.path / name in data]

    def _specs(self, place: int) -> samples.Specs:
        name = self.names[place]
        if not self.tree.archive:
            specs = _KEYED[self.suffix].specs if self.suffix in _KEYED else npy.specs
            return specs(self.path / name)
        if self.suffix == ".npy":
            with self.tree.archive.open(self.tree.members[name] or name) as file:
                header = npy.read_header(f"{self.title}/{name}", file)
            return {npy.KEY: FieldSpec(header.shape, header.dtype)}
        arrays = self.tree.files([name]).arrays(0, _PARSERS[self.suffix])
        return {key: FieldSpec(array.shape, array.dtype) for key, array in arrays.items()}

    def _is_described(self) -> bool:
        """Whether a file such as dataset.json lists the samples."""
        names = {name.rpartition("/")[2] for name in self.tree.members}
        return self.has_table or not names.isdisjoint(nearby.STANDARD_FILES)

    def are_samples(self) -> bool:
        """Whether each file is one sample. Raises if that is in doubt."""
        if self.request.sample_per_file is not None:
            return self.request.sample_per_file
        if self.has_table or self._lists_files():
            return True
        if self._is_npz():
            return False
        homes = [name.rpartition("/")[0] for name in self.names]
        last = {home.rpartition("/")[2] for home in homes}
        classes = [x for x in last if x and not (split_role(x) or samples.PART.search(x))]
        is_counted = len(classes) < 2 and len(self.found.data) > 1
        if is_counted and (by_labels := self.found.labels_each_file()) is not None:
            return by_labels
        guessed = samples.guess(self.names, self._specs, self.request, in_folder=True)
        if len(classes) > 1 and not guessed and not all(map(samples.PART.search, self.names)):
            # Files in class folders are samples, unless each may have a whole class or many rows.
            guessed = (guessed is None and len(set(homes)) < len(homes)) or None
        elif len(set(map(split_role, self.names))) == len(self.names):
            # The only file of a split holds all of its rows, unless it looks like one image.
            guessed = None if guessed else False
        return samples.settled(self.title, guessed, self._specs)

    def _lists_files(self) -> bool:
        """Whether a standard file such as dataset.json names the first of the files."""
        tables = (x for x in self.tree.members if x.rpartition("/")[2] in nearby.STANDARD_FILES)
        first = self.names[0].rpartition("/")[2].encode()
        for name in tables:
            data = self.tree.read_table(name)
            if first in data or nearby.is_unlabelled(data):
                return True
        return False

    def _is_npz(self) -> bool:
        """Whether this is an npz under the name of a zip."""
        is_flat = self.tree.archive and self.suffix == ".npy" and not self.tree.root.folders
        keys = (re.fullmatch(r"(arr_\d|\D+)\.npy", name) for name in self.names)
        return (
            bool(is_flat) and all(keys) and any(map(samples.LABEL.search, map(_stem, self.names)))
        )

    def of_parts(self) -> Source:
        """Joins the files along their first axis."""
        defaults = {"path": self.path, "encoding": "utf-8", "labels": self.labels}
        if unused := [k for k, x in self.given.items() if k not in defaults and x]:
            raise DataError(
                f"{self.title} is read as parts with many rows each, and {unused[0]}= is for "
                "samples. Leave it out, or pass sample_per_file=True."
            )
        if self.tree.archive and not self._is_npz():
            raise DataError(
                f"{self.title} has array files that each hold many rows. Unpack it, and load the "
                "folder. If each file is one sample, pass sample_per_file=True."
            )
        if self.suffix == ".npy" and not self.tree.archive:
            found = npy.Found.among(self.paths, self.labels, self.request.masks)
            return npy.of_parts([self.path], found, self.request)
        if not (self.labels is None or is_array(self.labels)):
            raise DataError(
                f"{self.title}: the labels of such parts are among their keys. Name them with "
                "label_key=, or pass label_key=None for none."
            )
        keyed, request = _KEYED.get(self.suffix, npz.KEYED), self.request
        keyed = dataclasses.replace(keyed, inside=lambda folder: self.paths)
        if self.labels is None:
            return keyed.of_parts([self.path], request)
        source = keyed.of_parts([self.path], dataclasses.replace(request, label_key=None))
        return source.with_fields(label=self.labels)

    def of_samples(self) -> Source:
        """Makes one row of each file."""
        request, keys = self.request, self._specs(0) if self.suffix in _KEYED else {}
        options = self._options(keys)
        by_name = len({split_role(_stem(name)) for name in self.names} - {None}) > 1
        by_name = by_name or (request.split is not None and not self.tree.root.folders)
        call = dataclasses.replace(options.call, split=None) if by_name else options.call
        hidden = [re.compile(re.escape(os.path.abspath(file))) for file in self.found.labels]
        found = folder_layout.of(self.tree.root.without(hidden), options.of_call(call))
        split, places = self._chosen(found, options, by_name)
        names = [found.names[place] for place in places]
        start = _within(self.path, found.folder.path)
        part = self._part([start + name for name in names], keys, options)
        if found.masks:
            masks = [os.path.relpath(found.masks[place], self.path) for place in places]
            stacked = samples.Stacked(self.tree.files(masks), npy.parse_sample)
            part.fields["mask"], part.masks = stacked.read(npy.KEY), ["mask"]
        if self.found.labels or is_array(self.labels):
            files = [x for x in self.found.labels if found.folder.path in x.parents]
            source = self.found.joined([part], files or self.found.labels, request)
        elif part.labels is not None:
            source = joined([part], request)
        else:
            source = joined([part], dataclasses.replace(request, numbering=Numbering()))
        is_labelled = "label" in source.spec
        by_folder = None if found.labels is None else found.labels[places]
        members, read, loaded = self.tree.members, self.tree.read_table, np.arange(len(names))
        described = labelling.of_members(
            found.folder.path, names, loaded, members, read, options, found.classes, by_folder
        )
        if is_labelled:
            origin, classes = table_of(source).notes.labels, list(source.class_names or ())
            described = dataclasses.replace(described, source=origin, classes=classes)
        source = labelling.applied(source, described, options)
        return noted(source, split=split, ignored_files=tuple(found.notes))

    def _options(self, keys: samples.Specs) -> Options:
        """The options for the rules of folders. Their messages repeat the whole call."""
        request, given = self.request, dict(self.given)
        fields = [] if request.fields is None else checked_fields(self.title, request.fields, None)
        # The first field names the array of an npy file, if that is not the image.
        skipped = (
            self.suffix == ".npy" and request.image_key is None and not self._is_column(fields)
        )
        further = [key for key in fields[int(skipped) :] if key not in keys]
        has_own = request.label_key in keys or (request.label_key == USUAL and "label" in keys)
        if has_own or request.label_key is None or self.found.labels or is_array(self.labels):
            # A flat folder's own labels.npy needs no option, so suggested calls must keep it.
            is_beside = self.found.labels and self.labels is None and not self.tree.root.folders
            given["labels"] = None if is_beside else False
        else:
            given["classes"] = request.numbering.classes
            given["first_label"] = request.numbering.first_label
        given["masks"] = request.masks if self.suffix == ".npy" else False
        options = Options.checked(split=request.split, fields=further or None, **given)
        names = ("image_key", "label_key", "layout", "bits", "background", "sample_per_file")
        shown = {k: x for k in names if (x := getattr(request, k)) is not getattr(Request, k)}
        return dataclasses.replace(options, call=options.call.using(**shown))

    def _is_column(self, fields: list[str]) -> bool:
        """Whether the first of the fields is a kind of file beside the samples, such as "txt"."""
        return not fields or f"{self.names[0][:-3]}{fields[0]}" in self.tree.members

    def _chosen(
        self, found: folder_layout.Layout, options: Options, by_name: bool
    ) -> tuple[str | None, list[int]]:
        """The split, and the places of its samples. Files that may be other data are an error."""
        if odd := [name for name in found.names if not name.lower().endswith(self.suffix)]:
            kinds = sorted({f"*{os.path.splitext(name)[1]}" for name in odd})
            raise options.error(
                f"{self.title} has {some(odd, 3)} among its {self.suffix} files.",
                {"To leave them out": options.call.using(skip_types=[*options.skip_types, *kinds])},
            )
        split, places = found.split, list(range(len(found.names)))
        if by_name:
            stems = list(map(_stem, found.names))
            named, places = samples.of_split(self.title, stems, self.request.split)
            split = named or split
        if found.labels is not None or self._is_described():
            return split, places
        if problem := samples.unlike_names([found.names[n] for n in places], self.request):
            fix = options.call.using(sample_per_file=True)
            raise options.error(f"{self.title}: {problem}", {"If each is one sample": fix})
        return split, sorted(places, key=lambda place: natural(found.names[place]))

    def _part(self, names: list[str], keys: samples.Specs, options: Options) -> Part:
        request, files = self.request, self.tree.files(names)
        own = request.fields and [x for x in request.fields if x not in (options.fields or ())]
        request = dataclasses.replace(request, split=None, fields=own)
        if self.suffix == ".npy":
            is_as_stored = request.image_key is None and request.layout is None
            array = self._in_place(names, files) if is_as_stored else None
            if array is None:
                array = samples.Stacked(files, npy.parse_sample).read(npy.KEY)
            return npy.part_of(self.title, array, request)
        if request.label_key == USUAL and "label" not in keys:
            request = dataclasses.replace(request, label_key=None)
        return samples.Stacked(files, _PARSERS[self.suffix]).part(request)

    def _in_place(self, names: list[str], files: samples.Files) -> Dense | None:
        """Maps like arrays that lie evenly spaced and uncompressed in a local zip, as EDM2's do."""
        infos: Any = [self.tree.members[name] for name in names]
        file = data_files.of(self.path) if self.tree.archive else None
        if not (self.tree.archive and isinstance(file, data_files.LocalFile)):
            return None
        steps = set(np.diff([info.header_offset for info in infos]).tolist())
        forms = {(x.compress_type, x.file_size, len(x.filename)) for x in infos}
        if len(steps) != 1 or len(forms) != 1 or min(steps) <= 0 or infos[0].compress_type:
            return None
        with self.tree.archive.open(infos[0]) as opened:
            header = npy.read_header(files.names[0], opened)
        header.check(files.names[0], infos[0].file_size)
        if header.fortran or header.dtype.str[:2] not in ("<f", "<V") or header.dtype.itemsize > 4:
            return None
        start, stride = npz.data_start(file, infos[0]), min(steps)
        if not header.shape or start + stride * (len(infos) - 1) + files.sizes[0] > file.size:
            return None
        whole, shape = MappedFile(self.path).bytes_from(start), (len(infos), files.sizes[0])
        members = np.ndarray(shape, np.uint8, whole, 0, (stride, 1))

        def build(out: Writer) -> None:
            # Reading a member through the zip checks its CRC, and shows where it really lies.
            leading = members[0, : header.size].tobytes()
            same = (
                files.read(n) == leading + row[header.size :].tobytes()
                for n, row in enumerate(members)
            )
            if all(same):
                out.append(
                    "checksums", row_checksums(members[:, header.size :][:, : header.nbytes])
                )

        found = cache.cached("sample-checksums", [files.version, start, stride], build).arrays
        if "checksums" not in found:
            return None
        first = header.view(whole[header.size :])
        strides = (stride, *first.strides)
        rows = np.ndarray((len(infos), *first.shape), first.dtype, whole, header.size, strides)
        return Dense.of(self.title, rows, Dense.of(self.title, found["checksums"]))


def _stem(name: str) -> str:
    return os.path.splitext(name.rpartition("/")[2])[0]


FORMAT = Format("arrays", recognises, load, rank=80, streams=True)

"""Folders and zips of array files: the parts of a larger array, or one file for each sample.

Parts follow the rules of shards. Samples follow those of image folders, so their labels come from
class folders or from a file such as EDM2's dataset.json.
"""

import contextlib
import dataclasses
import functools
import io
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxdata.codecs import images
from jaxdata.codecs.records import row_checksum
from jaxdata.data import saved
from jaxdata.data.columns import FieldSpec
from jaxdata.data.dense import Dense
from jaxdata.data.source import Source, make_source, noted, replaced, table_of
from jaxdata.errors import DataError
from jaxdata.formats import npy, npz, safetensors, zips
from jaxdata.formats.arrays import samples
from jaxdata.formats.arrays.conversion import Layout
from jaxdata.formats.arrays.parts import Part, Request, joined
from jaxdata.formats.discovery import sniff
from jaxdata.formats.discovery.folders import Folder, split_role
from jaxdata.formats.discovery.zip_tree import plain
from jaxdata.formats.folder import labelling, nearby
from jaxdata.formats.folder import layout as folder_layout
from jaxdata.formats.folder.options import Options, some
from jaxdata.formats.meaning import Numbering
from jaxdata.formats.options import is_array
from jaxdata.formats.protocol import USUAL, Format, checked_fields
from jaxdata.formats.table.delimited import ColumnKey as Column
from jaxdata.io import data_files
from jaxdata.io.byte_stores import MappedFile
from jaxdata.io.names import natural
from jaxdata.io.progress import progress
from jaxdata.io.tree import Node
from jaxdata.store import cache
from jaxdata.store.writer import Writer
from jaxdata.writing.saving import write_source

_PARSERS: dict[str, samples.Parse] = {
    ".npy": npy.parse_sample,
    ".npz": npz.parse,
    ".safetensors": safetensors.parse,
}
_SUFFIXES = tuple(_PARSERS)
_KEYED = {".npz": npz.KEYED, ".safetensors": safetensors.KEYED}
_TAIL_BYTES = 1 << 14
_PLACE = "place among the files"


def recognises(path: Path) -> bool:
    """A tree of image files is not one of arrays, even if their masks or labels are arrays."""
    if path.is_dir():
        arrays = pictures = 0
        with contextlib.suppress(PermissionError):
            for folder in Folder.of(Node.of(path)).walk():
                if (pictures := pictures + len(folder.images)) > 1:  # One may be a preview.
                    return False
                arrays += sum(name.lower().endswith(_SUFFIXES) for name in folder.files)
        return arrays > pictures
    if not zips.recognises(Node.of(path)):
        return False
    # A zip ends in its list of names, and parsing all of that takes seconds if it is long.
    file = data_files.of(path)
    tail = file.read(max(file.size - _TAIL_BYTES, 0), file.size).lower()
    return any(suffix.encode() in tail for suffix in _SUFFIXES) and _contents(path)["has_arrays"]


def _contents(path: Path) -> dict[str, Any]:
    """Whether a zip `has_arrays` and no images, and whether it `is_npz` under another name."""

    def build(out: Writer) -> None:
        with npz.opened(path) as archive:
            names = archive.namelist()

        def has(suffixes: tuple[str, ...]) -> bool:
            found = (plain(name) for name in names if name.lower().endswith(suffixes))
            return any(not any(map(sniff.is_hidden, name.split("/"))) for name in found)

        keys = [name[:-4] for name in names if name.endswith(".npy")]
        are_keys = all(re.fullmatch(r"arr_\d|[^\d/]+", key) for key in keys)
        out.meta["is_npz"] = are_keys and any(map(samples.LABEL.search, keys))
        out.meta["has_arrays"] = has(_SUFFIXES) and not has(images.SUFFIXES)

    return cache.cached("zip-contents", _version(path), build).meta


def _version(path: Path) -> object:
    file = data_files.of(path)
    is_local = isinstance(file, data_files.LocalFile)
    return [file.name, cache.identity([path]) if is_local else (file.size, file.version)]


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
    with contextlib.ExitStack() as stack:
        archive = functools.cache(lambda: stack.enter_context(npz.opened(path)))
        return _Reading(path, archive, request, given).source()


class _Plan(NamedTuple):
    """What the names and the tables of a tree say, before its samples are read.

    Attributes:
      rows: The labels and fields that folders and tables give, with each row's `_PLACE`.
      suffix: The extension of the samples.
      further: The names in `fields=` that are columns of tables, and not keys of the samples.
      versions: A cache key for the files of the "data", and for those of any "mask".
    """

    rows: Source
    suffix: str
    further: list[str]
    versions: dict[str, str]


class _Reading:
    """One load. `given` has the arguments that only folders and zips take.

    Listing a zip of a million samples takes a minute. So its plan is cached, and it is opened and
    listed only when one of the properties below is first used.
    """

    def __init__(
        self, path: Path, archive: Callable[[], zipfile.ZipFile], request: Request, given: Any
    ) -> None:
        self.path, self.archive, self.request, self.given = path, archive, request, given
        self.title, self.is_zip = data_files.location_of(path), not path.is_dir()
        self.labels = given["labels"]
        name = os.fspath(self.labels) if isinstance(self.labels, str | os.PathLike) else ".npy"
        self.has_table = not name.lower().endswith(".npy")

    def source(self) -> Source:
        """Loads the tree."""
        if not self.is_zip:
            return self._of_samples(self.plan) if self._are_samples() else self._of_parts()
        if _contents(self.path)["is_npz"] and not self.request.sample_per_file:
            return self._of_parts()
        is_alone = self.labels is None or self.labels is False  # No other file has a say.
        return self._of_samples(self._cached_plan() if is_alone else self.plan)

    @functools.cached_property
    def members(self) -> dict[str, Any]:
        """All files by their paths within the tree, each with its `ZipInfo` if that is a zip."""
        if self.is_zip:
            zips.refuse_bomb(self.path, self.archive(), data_files.of(self.path).size)
            return {plain(info.filename): info for info in self.archive().infolist()}
        starts = ((_within(self.path, x.path), x.files) for x in self.root.walk())
        return {start + name: None for start, files in starts for name in files}

    @functools.cached_property
    def root(self) -> Folder:
        if self.is_zip:
            return Folder.of_names(self.path, self.members, _SUFFIXES, self._read_table)
        return Folder.on_disk(self.path, _SUFFIXES)

    @functools.cached_property
    def suffix(self) -> str:
        """The extension that most of the array files have."""
        return max(_SUFFIXES, key=lambda end: sum(x.lower().endswith(end) for x in self.members))

    @functools.cached_property
    def array_files(self) -> list[str]:
        return [name for name in self.root.paths() if name.lower().endswith(self.suffix)]

    @functools.cached_property
    def paths(self) -> list[Path]:
        return [self.path / name for name in sorted(self.array_files, key=natural)]

    @functools.cached_property
    def found(self) -> npy.Found:
        """Which npy files hold data, and which hold labels."""
        paths = [] if self.is_zip or self.suffix in _KEYED else self.paths
        return npy.Found.among(paths, False if self.has_table else self.labels, None)

    @functools.cached_property
    def names(self) -> list[str]:
        """The array files that hold data."""
        labels = self.found.company
        return [name for name in self.array_files if not (labels and self.path / name in labels)]

    def _files(self, names: Sequence[str]) -> samples.Files:
        if not self.is_zip:
            return samples.Files.at(self.title, [self.path / name for name in names])

        def read(member: zipfile.ZipInfo) -> bytes:
            with self.archive().open(member) as file:
                return file.read(member.file_size + 1)  # It is not inflated beyond that size.

        def file(name: str) -> samples.File:
            info = self.members[name]
            return samples.File(f"{self.title}/{name}", info.file_size, lambda: read(info))

        version = [self.title, [(x, self.members[x].file_size, self.members[x].CRC) for x in names]]
        return samples.Files(self.title, version, lambda: list(map(file, names)))

    def _read_table(self, name: str) -> bytes:
        (file,) = self._files([name]).listed()
        label_tables.check_size(self.path / name, file.size)
        return file.read()

    def _specs(self, place: int) -> samples.Specs:
        name = self.names[place]
        if not self.is_zip:
            specs = _KEYED[self.suffix].specs if self.suffix in _KEYED else npy.specs
            return specs(self.path / name)
        if self.suffix == ".npy":
            with self.archive().open(self.members[name]) as file:
                header = npy.read_header(f"{self.title}/{name}", file)
            return {npy.KEY: FieldSpec(header.shape, header.dtype)}
        arrays = self._files([name]).listed()[0].arrays(_PARSERS[self.suffix])
        return {key: FieldSpec(array.shape, array.dtype) for key, array in arrays.items()}

    @functools.cached_property
    def is_listed(self) -> bool:
        """Whether the label file, or a standard one such as dataset.json, names the files."""
        tables = (x for x in self.members if x.rpartition("/")[2] in nearby.STANDARD_FILES)
        first = self.names[0].rpartition("/")[2].encode()
        return self.has_table or any(
            first in data or nearby.is_unlabelled(data) for data in map(self._read_table, tables)
        )

    def _are_samples(self) -> bool:
        """Whether each file is one sample. Raises if that is in doubt."""
        if self.request.sample_per_file is not None or self.is_listed:
            return self.request.sample_per_file is not False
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
        return samples.settled(self.title, guessed, self.names, self._specs)

    def _of_parts(self) -> Source:
        """Joins the files along their first axis."""
        request, always = self.request, ("path", "encoding", "labels")
        if unused := [name for name, value in self.given.items() if name not in always and value]:
            raise DataError(
                f"{self.title} is read as parts with many rows each, and {unused[0]}= is for "
                "samples. Leave it out, or pass sample_per_file=True."
            )
        if self.suffix == ".npy" and not self.is_zip:
            found = npy.Found.among(self.paths, self.labels, request.masks)
            return npy.of_parts([self.path], found, request)
        keyed = _KEYED.get(self.suffix, npz.KEYED)
        keyed = dataclasses.replace(keyed, inside=lambda folder: self.paths)
        if self.labels is None:
            return keyed.of_parts([self.path], request)
        if not (self.labels is False or is_array(self.labels)):
            raise DataError(
                f"{self.title}: the labels of such parts are among their keys. Name them with "
                "label_key=, or pass label_key=None for none."
            )
        source = keyed.of_parts([self.path], dataclasses.replace(request, label_key=None))
        return source if self.labels is False else source.with_fields(label=self.labels)

    def _options(self) -> Options:
        """The options for the rules of folders. Their messages repeat the whole call."""
        request, given = self.request, dict(self.given)
        keys = self._specs(0) if self.suffix in _KEYED else {}
        fields = [] if request.fields is None else checked_fields(self.title, request.fields, None)
        # The first field names the array of an npy file, unless it is a kind of file such as "txt".
        if fields and self.suffix == ".npy" and request.image_key is None:
            fields = fields[self.names[0][:-3] + fields[0] not in self.members :]
        has_own = (request.label_key or "label") in keys
        if has_own or request.label_key is None or self.found.labels or is_array(self.labels):
            # A flat folder's own labels.npy needs no option, so suggested calls must keep it.
            is_beside = self.found.labels and self.labels is None and not self.root.folders
            given["labels"] = None if is_beside else False
        else:
            given["classes"] = request.numbering.classes
            given["first_label"] = request.numbering.first_label
        given["masks"] = request.masks if self.suffix == ".npy" else False
        further = [field for field in fields if field not in keys]
        options = Options.checked(split=request.split, fields=further or None, **given)
        names = ("image_key", "label_key", "layout", "bits", "background", "sample_per_file")
        shown = {k: x for k in names if (x := getattr(request, k)) is not getattr(Request, k)}
        return dataclasses.replace(options, call=options.call.using(**shown))

    @functools.cached_property
    def listing(self) -> tuple[_Plan, dict[str, list[str]]]:
        """The plan, and the files that its `versions` stand for, in the order of the rows."""
        if self.is_zip and any(name.rpartition("/")[2] == npy.LABELS for name in self.members):
            raise DataError(f"{self.title} has a {npy.LABELS}. Unpack it, and load the folder.")
        if self.is_zip and not self._are_samples():
            raise DataError(
                f"{self.title} has array files that each hold many rows. Unpack it, and load the "
                "folder. If each file is one sample, pass sample_per_file=True."
            )
        options = self._options()
        found, places = self._chosen(options)
        names, loaded = [found.names[place] for place in places], np.arange(len(places))
        rows, folder = make_source(self.title, {_PLACE: loaded}), found.folder.path
        classes = found.classes, None if found.labels is None else found.labels[places]
        if self.is_zip or data_files.current():
            tables = self.members, self._read_table
            described = labelling.of_members(folder, names, loaded, *tables, options, *classes)
        else:
            listed = Listing(rows, folder.resolve(), names, loaded, found.other_types)
            described = labelling.of_folder(folder, listed, options, *classes)
        is_tied = found.labels is not None or self.is_listed
        if problem := not is_tied and samples.unlike_names(names, self.request):
            fix = options.call.using(sample_per_file=True)
            raise options.error(f"{self.title}: {problem}", {"If each is one sample": fix})
        rows = found.noted(labelling.applied(rows, described, options), options)
        start = _within(self.path, folder)
        files = {"data": [start + name for name in names]}
        if found.masks:
            files["mask"] = [os.path.relpath(found.masks[place], self.path) for place in places]
        versions = {kind: cache.digest(self._files(x).version) for kind, x in files.items()}
        return _Plan(rows, self.suffix, options.fields or [], versions), files

    @property
    def plan(self) -> _Plan:
        return self.listing[0]

    def _chosen(self, options: Options) -> tuple[folder_layout.ImageSet, Sequence[int]]:
        """The layout, and the places in it of the split's samples, in the order of the rows."""
        root, split = self.root, self.request.split
        if labels := set(self.array_files) - set(self.names):
            rest = Folder.of_names(self.path, self.members.keys() - labels)
            root = dataclasses.replace(root, entries=rest.entries)
        roles = {split_role(name.rpartition("/")[2]) for name in self.names} - {None}
        by_name = len(roles) > 1 or (split is not None and not root.folders)
        call = dataclasses.replace(options.call, split=None) if by_name else options.call
        found = folder_layout.of(root, options.of_call(call))
        if odd := [name for name in found.names if not name.lower().endswith(self.suffix)]:
            kinds = sorted({f"*{os.path.splitext(name)[1]}" for name in odd})
            raise options.error(
                f"{self.title} has {some(odd, 3)} among its {self.suffix} files.",
                {"To leave them out": options.call.using(skip_types=[*options.skip_types, *kinds])},
            )
        places: Sequence[int] = range(len(found.names))
        if by_name:
            bare = [name.rpartition("/")[2] for name in found.names]
            split, places = samples.of_split(self.title, bare, split)
            found.split = split or found.split
        by_order = self.found.labels or is_array(self.labels)
        if by_order or not (found.labels is not None or self.is_listed):
            places = sorted(places, key=lambda place: natural(found.names[place]))
        return found, places

    def _cached_plan(self) -> _Plan:
        def build(out: Writer) -> None:
            rows, *rest = self.plan
            write_source(out, rows)
            out.meta.update(plan=rest, notes=dataclasses.asdict(table_of(rows).notes))

        numbering = dataclasses.replace(self.request.numbering, training=tuple)
        options = dataclasses.replace(self.request, numbering=numbering), self.given
        store = cache.cached("zip-plan", [_version(self.path), repr(options)], build)
        notes = {k: tuple(x) if isinstance(x, list) else x for k, x in store.meta["notes"].items()}
        return _Plan(noted(saved.from_store(store, self.title), **notes), *store.meta["plan"])

    def _of_samples(self, plan: _Plan) -> Source:
        """Makes one row of each file, and adds what the plan says of it."""
        request, part = self.request, self._part(plan)
        if self.found.labels or is_array(self.labels):
            paths = [self.path / name for name in self.listing[1]["data"]]
            source = self.found.of_samples(part, paths, request)
        else:
            numbering = Numbering() if part.labels is None else request.numbering
            source = joined([part], dataclasses.replace(request, numbering=numbering))
        if len(plan.rows) < len(source):
            source = source.subset(plan.rows[_PLACE])
        own, added = table_of(source), table_of(plan.rows)
        labelled = own if "label" in own.views else added
        views = {**own.views, **{k: x for k, x in added.views.items() if k != _PLACE}}
        source = replaced(source, views=views, class_names=labelled.class_names, notes=added.notes)
        unread = own.notes.unread_fields + added.notes.unread_fields
        return noted(source, labels=labelled.notes.labels, unread_fields=unread)

    def _part(self, plan: _Plan) -> Part:
        def files(kind: str) -> samples.Files:
            def listed() -> Sequence[samples.File]:
                return self._files(self.listing[1][kind]).listed()

            return samples.Files(self.title, plan.versions[kind], listed)

        own = self.request.fields and [x for x in self.request.fields if x not in plan.further]
        request = dataclasses.replace(self.request, split=None, fields=own)
        if plan.suffix != ".npy":
            stacked = samples.Stacked(files("data"), _PARSERS[plan.suffix])
            if request.label_key == USUAL and "label" not in stacked.names:
                request = dataclasses.replace(request, label_key=None)
            return stacked.part(request)
        array: Any = self._in_place(plan) if self.is_zip and request.image_key is None else None
        if array is None:
            array = npy.stacked(files("data"))
        elif request.layout is not None:
            array = array.values
        part = npy.part_of(self.title, array, request)
        if "mask" in plan.versions:
            part.fields["mask"], part.masks = npy.stacked(files("mask")), ["mask"]
        return part

    def _in_place(self, plan: _Plan) -> Dense | None:
        """Maps like floats that lie evenly spaced and uncompressed in a local zip, as EDM2's do."""
        if not isinstance(file := data_files.of(self.path), data_files.LocalFile):
            return None
        whole = MappedFile(self.path).bytes_from(0)

        def build(out: Writer) -> None:
            names = self.listing[1]["data"]
            infos = [self.members[name] for name in names]
            stride = infos[min(1, len(infos) - 1)].header_offset - infos[0].header_offset
            if stride <= 0 or infos[0].compress_type != zipfile.ZIP_STORED:
                return
            with self.archive().open(infos[0]) as opened:
                header = npy.read_header(f"{self.title}/{names[0]}", opened)
            is_float = header.dtype.str in ("<f2", "<f4", "<V2")
            if header.fortran or not (is_float and header.shape and header.nbytes > 0):
                return
            start, size = npz.data_start(file, infos[0]), header.size + header.nbytes
            leading, checksums = whole[start:][: header.size].tobytes(), []
            with progress(f"Checking {self.title}", len(infos), " files") as bar:
                for place, info in enumerate(infos):
                    # The zip's own CRC shows that the member is sound, and really lies here.
                    data = whole[start + place * stride :][:size].tobytes()
                    is_alike = data.startswith(leading) and len(data) == info.file_size == size
                    if not is_alike or zlib.crc32(data) != info.CRC:
                        return
                    checksums.append(row_checksum(data[header.size :]))
                    bar.update(1)
            out.append("checksums", np.array(checksums, np.uint32))
            out.meta["place"] = start, header.size, stride

        store = cache.cached("zip-rows", [_version(self.path), plan.versions["data"]], build)
        if "place" not in store.meta:
            return None
        (start, size, stride), checksums = store.meta["place"], store.arrays["checksums"]
        header = npy.read_header(self.title, io.BytesIO(whole[start:][:size].tobytes()))
        first = header.view(whole[start + size :])
        shape, strides = (len(checksums), *first.shape), (stride, *first.strides)
        rows = np.ndarray(shape, first.dtype, whole, start + size, strides)
        return Dense.of(self.title, rows, Dense.of(self.title, checksums))


def _within(root: Path, folder: Path) -> str:
    return "".join(f"{step}/" for step in folder.relative_to(root).parts)


FORMAT = Format("arrays", recognises, load, rank=80, streams=True)

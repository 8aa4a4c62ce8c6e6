"""Folders and zips of array files: the parts of a larger array, or one file for each sample.

Parts follow the rules of shards. Samples follow those of image folders, so their labels come from
class folders or from a file such as EDM2's dataset.json.
"""

import contextlib
import dataclasses
import functools
import io
import math
import os
import re
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.codecs import images
from jaxdata.codecs.records import row_checksum
from jaxdata.data import storage
from jaxdata.data.columns import Dense
from jaxdata.data.source import Source, make_source, noted, replaced, table_of
from jaxdata.errors import DataError
from jaxdata.formats.arrays import gathering
from jaxdata.formats.arrays.named import bare_part
from jaxdata.formats.arrays.numpy_files import (
    Header,
    Npy,
    Npz,
    Safetensors,
    Stacked,
    data_start,
    version_of,
)
from jaxdata.formats.arrays.parts import ArrayOptions, Part
from jaxdata.formats.folder import is_zip, labelling, layout, nearby
from jaxdata.formats.folder.options import Options, some
from jaxdata.formats.folder_tree import Folder
from jaxdata.formats.meaning import Numbering
from jaxdata.formats.options import is_array
from jaxdata.formats.protocol import USUAL, ChoiceError, checked_fields
from jaxdata.formats.split_names import split_role
from jaxdata.formats.table import sheets
from jaxdata.io import zip_tree
from jaxdata.io.progress import progress
from jaxdata.io.tree import Node, natural
from jaxdata.store import cache
from jaxdata.store.array_writer import ArrayWriter
from jaxdata.writing.saving import write_source

OPTIONS = (
    *("first_classes", "file_column", "label_column", "order", "encoding"),
    *("skip_unlisted", "skip_types"),
)
"""The options of image folders that samples take too."""
_CONTAINERS = {".npy": Npy, ".npz": Npz, ".safetensors": Safetensors}
_SUFFIXES = tuple(_CONTAINERS)
_TAIL_BYTES = 1 << 14
_PLACE = "place among the files"


def is_array_tree(node: Node) -> bool:
    """A tree of image files is not one of arrays, even if their masks or labels are arrays."""
    if node.is_dir():
        return _has_arrays(node)
    if not is_zip(node):
        return False
    # A zip ends in its list of names, and parsing all of that takes seconds if it is long.
    tail = node.read(max(node.size - _TAIL_BYTES, 0), node.size).lower()
    return any(suffix.encode() in tail for suffix in _SUFFIXES) and _zip_holds(node)["arrays"]


def _has_arrays(root: Node) -> bool:
    arrays = pictures = 0
    with contextlib.suppress(PermissionError):
        for folder in Folder.of(root, images.SUFFIXES).walk():
            if (pictures := pictures + len(folder.images)) > 1:  # One may be a preview.
                return False
            arrays += sum(name.lower().endswith(_SUFFIXES) for name in folder.files)
    return arrays > pictures


def _zip_holds(file: Node) -> dict[str, bool]:
    """Whether a zip holds "arrays", and whether those are the "keys" of an npz file."""

    def build(out: ArrayWriter) -> None:
        root = zip_tree.root(file)
        keys = [name[:-4] for name in Folder.of(root, (".npy",)).paths()]
        are_keys = all(re.fullmatch(r"arr_\d|[^\d/]+", key) for key in keys)
        out.meta["keys"] = are_keys and any(map(gathering.LABEL.search, keys))
        out.meta["arrays"] = _has_arrays(root)

    return cache.cached("zip-contents", [_version(file), 2], build, inputs=[file]).meta


def _version(file: Node) -> object:
    return [str(file), file.tree.identity([file])]


def load(node: Node, request: ArrayOptions, **given: Any) -> Source:
    """Loads a folder or a zip. `given` has those of the `OPTIONS` that the user passed."""
    tree = _ArrayTree(node, request, given)
    if tree.is_zip and _zip_holds(node)["keys"] and not request.sample_per_file:
        return gathering.load(Npz, [node], request)
    return tree.of_samples() if tree.is_zip or tree.are_samples() else tree.of_parts()


class _SampleLayout(NamedTuple):
    """What the names and the tables of a tree say, before its samples are read.

    Attributes:
      rows: The labels and fields that folders and tables give, with each row's `_PLACE`.
      further: The names in `fields=` that are columns of tables, and not keys of the samples.
      versions: A cache key for the files of the "data", and for those of any "mask".
    """

    rows: Source
    further: list[str]
    versions: dict[str, str]


class _ArrayTree:
    """One load of a folder or a zip.

    Listing a zip of a million samples takes a minute. So its plan is cached, and it is listed only
    when one of the properties below is first used.
    """

    def __init__(self, node: Node, request: ArrayOptions, given: dict[str, Any]) -> None:
        self.node, self.request, self.given, self.is_zip = node, request, given, node.is_file()
        # In a zip that is loaded without `labels=`, no other file has a say.
        self.is_alone = self.is_zip and (request.labels is None or request.labels is False)
        name = request.labels if isinstance(request.labels, str | os.PathLike) else ".npy"
        self.has_table = not os.fspath(name).lower().endswith(_SUFFIXES)

    @functools.cached_property
    def folder(self) -> Folder:
        return Folder.of(zip_tree.root(self.node) if self.is_zip else self.node, _SUFFIXES)

    @functools.cached_property
    def suffix(self) -> str:
        """The extension that most of the array files have."""
        names = self.folder.paths()
        return max(_SUFFIXES, key=lambda end: sum(x.lower().endswith(end) for x in names))

    @functools.cached_property
    def company(self) -> gathering.Gathered:
        """Which files hold data, and which hold labels. The rules of folders find any masks."""
        names = (name for name in self.folder.paths() if name.lower().endswith(self.suffix))
        files = [self.folder.node / name for name in sorted(names, key=natural)]
        request = self.request.but(labels=False if self.has_table else self.request.labels)
        return gathering.Gathered(_CONTAINERS[self.suffix], files, request.but(masks=None))

    @functools.cached_property
    def is_listed(self) -> bool:
        """Whether the label file, or a standard one such as dataset.json, names the files."""
        walk, first = self.folder.walk(), self.company.data[0].name.encode()
        tables = (x.node / name for x in walk for name in x.files if name in nearby.STANDARD_FILES)
        contents = map(sheets.content, tables)
        return self.has_table or any(first in x or nearby.is_unlabelled(x) for x in contents)

    def are_samples(self) -> bool:
        """Whether each file is one sample. Raises if that is in doubt."""
        is_said = self.request.sample_per_file is None and self.is_listed
        return is_said or self.company.are_samples(self.node, self.folder.node)

    def of_parts(self) -> Source:
        """Joins the files along their first axis."""
        if unused := [name for name, value in self.given.items() if value and name != "encoding"]:
            raise DataError(
                f"{self.node} is read as parts with many rows each, and {unused[0]}= is for "
                "samples. Leave it out, or pass sample_per_file=True."
            )
        container, files = self.company.container, [*self.company.data, *self.company.met]
        return gathering.Gathered(container, files, self.request).of_parts([self.node])

    def _options(self) -> Options:
        """The options for the rules of folders."""
        request, company, is_bare = self.request, self.company, self.suffix == ".npy"
        first, given = company.data[0], self.given | {"labels": request.labels}
        keys = {} if is_bare else gathering.specs_of(first)
        fields = [] if request.fields is None else checked_fields(self.node, request.fields, None)
        # The first field names the array of an npy file, unless it is a kind of file such as "txt".
        if fields and is_bare and request.image_key is None:
            fields = fields[not first.with_name(f"{first.stem}.{fields[0]}").exists() :]
        has_own = request.label_key is None or (request.label_key or "label") in keys
        if (has_own and not self.has_table) or company.labels or is_array(request.labels):
            # A flat folder's own labels.npy needs no option, so suggested calls must keep it.
            is_beside = company.labels and request.labels is None and not self.folder.folders
            given["labels"] = None if is_beside else False
        else:
            numbering = request.numbering
            given |= {"classes": numbering.classes, "first_label": numbering.first_label}
        given["fields"] = [field for field in fields if field not in keys] or None
        given["masks"] = request.masks if is_bare else False
        return Options.checked(self.folder.node, request.split, **given)

    @functools.cached_property
    def listing(self) -> tuple[_SampleLayout, dict[str, list[Node]]]:
        """The plan, and the files that its `versions` stand for, in the order of the rows."""
        if self.is_zip and (inner := sorted(self.company.met)):
            raise DataError(f"{self.node} has a {inner[0].name}. Unpack it, and load the folder.")
        if self.is_zip and not self.are_samples():
            raise DataError(
                f"{self.node} has array files that each hold many rows. Unpack it, and load the "
                "folder. If each file is one sample, pass sample_per_file=True."
            )
        found, places = self._chosen(options := self._options())
        files = {"data": [found.folder.node / found.names[place] for place in places]}
        files |= {"mask": [found.masks[place] for place in places]} if found.masks else {}
        rows = make_source(str(self.node), {_PLACE: np.arange(len(places))})
        rows = labelling.applied(rows, found, np.array(places), options)
        is_tied = found.labels is not None or self.is_listed
        if problem := not is_tied and gathering.unlike_names(files["data"], self.request):
            fix = {"sample_per_file": True}
            raise options.error(f"{self.node}: {problem}", {"If each is one sample": fix})
        versions = {kind: version_of(nodes) for kind, nodes in files.items()}
        return _SampleLayout(rows, options.fields or [], versions), files

    def _chosen(self, options: Options) -> tuple[layout.ImageSet, Sequence[int]]:
        """The layout, and the places in it of the split's samples, in the order of the rows."""
        split, company, root = self.request.split, self.company, self.folder
        root = Folder.of(root.node, _SUFFIXES, hidden=company.met) if company.met else root
        roles = {split_role(file.name) for file in company.data} - {None}
        by_name = len(roles) > 1 or (split is not None and not root.folders)
        try:
            found = layout.of(root, options.using(split=None) if by_name else options)
        except ChoiceError as error:
            for changes in error.choices.values() if by_name else ():
                changes["split"] = changes["split"] or split
            raise
        if odd := [name for name in found.names if not name.lower().endswith(self.suffix)]:
            kinds = sorted({f"*{os.path.splitext(name)[1]}" for name in odd})
            raise options.error(
                f"{self.node} has {some(odd, 3)} among its {self.suffix} files.",
                {"To leave them out": {"skip_types": [*options.skip_types, *kinds]}},
            )
        places: Sequence[int] = range(len(found.names))
        if by_name:
            names = [name.rpartition("/")[2] for name in found.names]
            split, places = gathering.of_split(self.node, names, split)
            found.split = split or found.split
        by_order = company.labels or is_array(self.request.labels)
        if by_order or not (found.labels is not None or self.is_listed):
            places = sorted(places, key=lambda place: natural(found.names[place]))
        return found, places

    def _plan(self) -> _SampleLayout:
        """The plan, which is made only once for a zip."""
        if not self.is_alone:
            return self.listing[0]

        def build(out: ArrayWriter) -> None:
            rows, *rest = self.listing[0]
            write_source(out, rows)
            out.meta.update(plan=rest, notes=dataclasses.asdict(table_of(rows).notes))

        numbering = dataclasses.replace(self.request.numbering, training=tuple)
        key = [_version(self.node), repr((self.request.but(numbering=numbering), self.given)), 2]
        store = cache.cached("zip-plan", key, build, inputs=[self.node])
        notes = {k: tuple(x) if isinstance(x, list) else x for k, x in store.meta["notes"].items()}
        rows = noted(storage.from_store(store, str(self.node)), **notes)
        return _SampleLayout(rows, *store.meta["plan"])

    def of_samples(self) -> Source:
        """Makes one row of each file, and adds what the plan says of it."""
        request, plan = self.request, self._plan()
        files = [] if self.is_alone else self.company.labels_of(self.node, self.listing[1]["data"])
        own = request.fields and [field for field in request.fields if field not in plan.further]
        part = self._part(plan, gathering.beside(files, request).but(fields=own, split=None))
        if part.labels is None and not (files or is_array(request.labels)):
            request = request.but(numbering=Numbering())  # The plan has numbered any labels.
        masks = [(self.node, self._stacked(plan, k).first()) for k in plan.versions if k == "mask"]
        source = gathering.source_of([part], request, gathering.of_samples(files), masks)
        if len(plan.rows) < len(source):
            source = source.subset(plan.rows[_PLACE])
        read, added = table_of(source), table_of(plan.rows)
        labelled = read if "label" in read.views else added
        views = {**read.views, **{k: x for k, x in added.views.items() if k != _PLACE}}
        source = replaced(source, views=views, class_names=labelled.class_names, notes=added.notes)
        unread = read.notes.unread_fields + added.notes.unread_fields
        return noted(source, labels=labelled.notes.labels, unread_fields=unread)

    def _stacked(self, plan: _SampleLayout, kind: str) -> Stacked:
        return Stacked(self.node, lambda: self.listing[1][kind], plan.versions[kind])

    def _part(self, plan: _SampleLayout, request: ArrayOptions) -> Part:
        if self.is_zip and request.image_key is None and (rows := self._in_place(plan)):
            return bare_part(self.node, rows if request.layout is None else rows.values, request)
        arrays = self._stacked(plan, "data")
        is_optional = request.label_key == USUAL and "label" not in arrays.specs
        return arrays.part(request.but(label_key=None) if is_optional else request)

    def _in_place(self, plan: _SampleLayout) -> Dense | None:
        """Like floats that lie evenly spaced and uncompressed in a zip, as EDM2's do."""
        file, name = self.node, str(self.node)
        whole = Dense.of(name, file.array(0, (file.size,), np.uint8, math.inf))
        if whole.fetched and self.request.layout is not None:  # Only a copy can be reordered.
            return None

        def build(out: ArrayWriter) -> None:
            members: list[Any] = self.listing[1]["data"]
            infos, checksums = [member.info for member in members], []
            stride = infos[min(1, len(infos) - 1)].header_offset - infos[0].header_offset
            if stride <= 0 or infos[0].compress_type or self.suffix != ".npy":
                return
            header = Header.of_npy(members[0], io.BytesIO(leading := members[0].head()))
            is_float = header.dtype.str in ("<f2", "<f4", "<V2")
            if header.fortran or not (is_float and header.shape and header.end > header.start):
                return
            start = data_start(file, infos[0])
            with file.open() as opened, progress(f"Checking {name}", len(infos), " files") as bar:
                for place, info in enumerate(infos):
                    opened.seek(start + place * stride)
                    # The zip's own CRC shows that the member is sound, and really lies here.
                    data = opened.read(min(header.end, info.file_size))
                    is_alike = data.startswith(leading[: header.start]) and len(data) == header.end
                    if not is_alike or zlib.crc32(data) != info.CRC:
                        return
                    checksums.append(row_checksum(data[header.start :]))
                    bar.update(1)
            out.append("checksums", np.array(checksums, np.uint32))
            out.meta["rows"] = start + header.start, stride, header.shape, header.dtype.name

        key = [_version(file), plan.versions["data"], 2]
        if "rows" not in (store := cache.cached("zip-rows", key, build, inputs=[file])).meta:
            return None
        (start, stride, row, dtype), checksums = store.meta["rows"], store.arrays["checksums"]
        form = (len(checksums), *row), np.dtype(dtype), Dense.of(name, checksums)
        return Dense(name, whole.store, whole.offset + start, stride, *form)

"""Loads a list of array files in any container: as parts or as samples, with their company.

The company of some data is the files that hold its labels or its masks. Each has a single array.
"""

import collections
import dataclasses
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdata.data.source import Source
from jaxdata.errors import DataError
from jaxdata.formats import paths, shards
from jaxdata.formats.arrays import numpy_files, samples
from jaxdata.formats.arrays.named import KEY, NamedArrays
from jaxdata.formats.arrays.parts import ArrayOptions, Part, in_memory, joined
from jaxdata.formats.meaning import Origin
from jaxdata.formats.options import is_array
from jaxdata.formats.shard_names import form_of, shared_folder, words_of
from jaxdata.formats.split_names import split_role
from jaxdata.io.tree import Node, title_of

# The files of CIFAR-10-C and its kin all hold the same images, each with another corruption.
_CORRUPTION = re.compile(
    r"\w+_(noise|blur)|snow|frost|fog|brightness|contrast|elastic_transform|pixelate"
    r"|jpeg_compression|spatter|saturate"
)
# The words in which the names of images, their labels and their masks differ.
_ROLE = re.compile(
    r"[xy]|data|cls|class(es)?|(image|img|input|sample|feature|latent|embedding|label|target|mask)s?"
)


@dataclasses.dataclass(frozen=True)
class Container:
    """A format whose files hold arrays.

    Attributes:
      opened: Opens one file.
      holds_samples: Whether a file may be one sample, or the labels of another file.
      inside: Lists the files in a folder.
    """

    opened: Callable[[Node], NamedArrays]
    holds_samples: bool = False
    inside: Callable[[Node], list[Node]] = lambda folder: []

    @property
    def is_bare(self) -> bool:
        """Whether a file has one array without a name, so that `masks=` names files, not keys."""
        return self.opened is numpy_files.Npy

    def load(self, files: Sequence[Node], request: ArrayOptions) -> Source:
        """Loads the files of a glob or a list."""
        company = self.company(files, request)
        data, title, are_samples = company.data, title_of(company.data), request.sample_per_file
        if not self.holds_samples:
            refuse_samples(title, request)
        elif are_samples is None and len(data) > 1:
            by_labels = company.labels_each_file()
            guessed = samples.guess(data, request, False) if by_labels is None else by_labels
            are_samples = samples.settled(title, data, guessed)
        if not are_samples:
            return self.of_parts(data, company, request)
        split, data = _chosen_samples(title, data, request)
        labels = company.labels_of(title, data)
        part = samples.Stacked.of(title, data).part(beside(labels, request))
        part.notes["split"] = split
        add_masks([part], of_samples(company.masks))
        add_labels([part], of_samples(labels), request)
        return joined([part], request)

    def company(self, files: Sequence[Node], request: ArrayOptions) -> "Company":
        """Tells the files apart, since a folder or a glob often has all kinds."""
        given, tree = request.labels, files[0].tree
        is_named = not (given is None or given is False or is_array(given))
        labels = paths.nodes(given, tree) if is_named else []
        masks = paths.nodes(request.masks, tree) if self.is_bare and request.masks else []
        names, taken = {x.name for x in labels + masks}, {x.resolve() for x in labels + masks}
        rest = [x for x in files if not (x.name in names and x.resolve() in taken)] or files
        met = _label_files(rest) if self.holds_samples else {}
        data = [file for file in rest if file not in met]
        return Company(
            data, list(met) if given is None else labels, masks, given, {*files} - {*data}
        )

    def of_parts(self, given: Sequence[Node], company: "Company", request: ArrayOptions) -> Source:
        """Joins files that each hold many rows. `given` is the company's data, or its folder."""
        title, data = title_of(given), company.data
        named = {file for file in data if self.is_bare and "mask" in file.name.lower()}
        masks = _twins([file for file in data if file not in named], named)
        others = company.met | set(masks.values())
        data, given = ([file for file in some if file not in others] for some in (data, given))
        is_named = company.given is not None and len(company.labels) == 1 and given == data
        may_share = (
            (is_named or any(_CORRUPTION.fullmatch(file.stem) for file in data))
            and len({form_of(file.name) for file in data}) > 1
            and not any(split_role(file.name) for file in data)
            and len({file.parent for file in data}) == 1
        )
        split, chosen = shards.of_split(
            [file.parent / file.name for file in data] if may_share else given,  # As if named.
            request.split,
            self.inside if given == data else lambda folder: data,
            holds_splits=not self.is_bare,
            company=others,
        )
        if request.masks is None and (own := _own(title, chosen, masks, "masks")):
            raise _unnamed(title, "masks", own, chosen[0])
        files = company._replace(data=data).labels_of(title, chosen)

        def read(file: Node) -> Part:
            arrays, asked = self.opened(file), beside(files, request)
            # The split may be in the file's name, or else in its keys.
            part = arrays.part(asked.but(split=None) if split and not arrays.splits else asked)
            part.notes["split"] = part.notes.get("split") or split
            return part

        chosen[0].tree.will_read([*chosen, *files, *company.masks])
        parts = chosen[0].tree.each(read, chosen)
        labels = [(file, single_array(file, "labels")) for file in files]
        if len(labels) == 1 < len(parts) and labels[0][1].shape[:1] == (len(parts[0]),):
            # A numbered file, such as label-0.npy, has the labels of one part and not of each.
            if not (may_share or files[0].stem[-1:].isdigit()):
                raise DataError(
                    f"{files[0]} has {len(parts[0])} labels, as many as one of the {len(parts)} "
                    f"parts of {title}. Give a file for each part, or one for all rows. If every "
                    f"part has these same labels, pass labels=[{str(files[0])!r}] * {len(parts)}."
                )
            labels *= len(parts) if may_share else 1
        add_masks(parts, [(file, single_array(file, "masks")) for file in company.masks])
        add_labels(parts, labels, request)
        return joined(parts, request)


NPY = Container(numpy_files.Npy, holds_samples=True)
NPZ = Container(numpy_files.Npz, holds_samples=True)
SAFETENSORS = Container(numpy_files.Safetensors, holds_samples=True)


class Company(NamedTuple):
    """The files that a load has met, sorted by what they hold.

    Attributes:
      data: The files of images or features.
      labels: The files that `labels=` names or, without that option, that look like labels.
      masks: The files that `masks=` names.
      given: The option `labels`, which may be an array, or False for no labels.
      met: All that are not data, whether they are used or not.
    """

    data: list[Node]
    labels: list[Node]
    masks: list[Node]
    given: Any
    met: set[Node]

    def labels_each_file(self) -> bool | None:
        """Whether there is a label for each file, and not for each row. None if both may be so."""
        if not (self.labels or is_array(self.given)):
            return None
        shape = samples.main_shape(self.data[0])
        labels = samples.main_shape(self.labels[0]) if self.labels else (len(self.given),)
        if len(self.labels) > 1:
            return labels in ((), (1,)) and labels != shape[:1]
        if labels[:1] != (len(self.data),):
            return False
        return None if shape[:1] in ((1,), labels[:1]) or len(shape) > 3 else True

    def labels_of(self, title: object, chosen: Sequence[Node]) -> list[Node]:
        """The label files of some of the data. Files that may or may not be theirs are an error."""
        if self.given is not None or not self.labels:
            return self.labels
        twins = _twins(self.data, self.labels)
        if own := _own(title, chosen, twins, "labels"):
            return own
        others, loose = set(self.data) - set(chosen), set(self.labels) - set(twins.values())
        homes = {folder for home in {x.parent for x in chosen} for folder in (home, *home.parents)}
        roles = {None, *map(_split_of, chosen)}
        near = sorted(x for x in loose if x.parent in homes and split_role(x.name) in roles)
        near = near or ([] if others else sorted(loose))
        folders = {file.parent for file in near}
        rivals = [file for file in others if not folders.isdisjoint(file.parents)]
        is_split = rivals and any(map(_split_of, (*chosen, *rivals)))
        if is_split or any(file.stem != "labels" for file in near):
            raise _unnamed(title, "labels", near, chosen[0])
        return near if len(near) < 2 else [file.with_name(near[0].name) for file in chosen]


def _split_of(file: Node) -> str | None:
    return split_role(file.name) or split_role(file.parent.name)


def _chosen_samples(title: str, files: list[Node], request: ArrayOptions) -> tuple[Any, list[Node]]:
    """The split and the files that a glob or a list of samples gives."""
    is_glob = files[0].pattern is not None
    if not is_glob and request.split is None:  # Files that are named one by one are a choice.
        return None, files
    names = [file.name if split_role(file.name) else file.parent.name for file in files]
    split, places = samples.of_split(title, names, request.split)
    if request.split is None and len(places) < len(files):
        raise DataError(f"{title}: the files are named for several splits. Pass split={split!r}.")
    files = [files[place] for place in places]
    if is_glob and (problem := samples.unlike_names(files, request)):
        raise DataError(f"{title}: {problem} If each is one sample, pass sample_per_file=True.")
    return split, files


def _label_files(files: Sequence[Node]) -> dict[Node, None]:
    """The files that hold the labels of the others, going by their names and their shapes."""
    named, data = collections.defaultdict(list), []
    top = len(shared_folder(files))  # The name of a folder that holds them all tells none apart.
    for file in files:
        if samples.LABEL.search(file.stem) or str(file.parent)[top:].lower().endswith("labels"):
            named[file.parent, form_of(file.name)].append(file)
        else:
            data.append(file)

    def are_labels(like: list[Node]) -> bool:
        found = [samples.specs(file).values() for file in (like[0], *data[:1])]
        if any(len(specs) != 1 for specs in found) or len(like) == len(files):
            return False  # Files with several arrays have their labels among those.
        if like[0].stem == "labels" or not data:
            return like[0].stem == "labels"
        shape, other = (spec.shape for specs in found for spec in specs)
        is_like_data = len(shape) == len(other) and shape[1:] == other[1:]
        return len(shape) < 3 and not (is_like_data or samples.is_mask_of(shape, other))

    return dict.fromkeys(file for like in filter(are_labels, named.values()) for file in like)


def _twins(data: Iterable[Node], others: Collection[Node]) -> dict[Node, Node]:
    """Pairs files whose paths differ only in their role, as `x_train.npy` and `y_train.npy` do."""

    def rest(file: Node) -> tuple[str, ...]:
        return tuple(word for word in words_of(str(file)) if not _ROLE.fullmatch(word))

    alike = collections.defaultdict(list)
    for file in others:
        alike[rest(file)].append(file)
    pairs = ((file, alike.get(rest(file), ())) for file in (data if others else ()))
    return {file: found[0] for file, found in pairs if len(found) == 1}


def _own(title: Any, chosen: Sequence[Node], twins: Mapping[Node, Node], option: str) -> list[Node]:
    """The twin of each chosen file, or nothing if none has one."""
    own = [twins[file] for file in chosen if file in twins]
    if 0 < len(own) < len(chosen):
        lacking = next(file for file in chosen if file not in twins)
        raise DataError(
            f"{title}: {lacking.name} has no file of {option} such as {own[0].name}. Write it or, "
            f"for no {option}, pass {option}=False."
        )
    return own


def _unnamed(title: object, option: str, files: Sequence[Node], data: Node) -> DataError:
    names = list(map(str, files))
    return DataError(
        f"{title}: {names[0]} may have the {option} of {data.name}. To use it, pass "
        f"{option}={names if names[1:] else names[0]!r}. For no {option}, pass {option}=False."
    )


def refuse_samples(name: object, request: ArrayOptions) -> None:
    """Raises if a format whose files always hold many rows is asked for samples."""
    if request.sample_per_file:
        raise DataError(f"{name}: sample_per_file=True is for npy, npz and safetensors.")


def beside(label_files: Sequence[Node], request: ArrayOptions) -> ArrayOptions:
    """What to ask of the data's own files, which have no say if the labels come from elsewhere."""
    return request.but(label_key=None) if label_files or request.labels is not None else request


def single_array(file: Node, option: str) -> Any:
    """The array in a file that `labels=` or `masks=` names."""
    if not (arrays := samples.opened(file)) or len(arrays.keys) != 1:
        raise DataError(
            f"{file} does not hold one array. In this format, {option}= takes the {option} "
            "themselves or an npy, npz or safetensors file with nothing else. Read the file first, "
            "as with np.load(file)[key], and pass or save that array."
        )
    return arrays.read(arrays.keys[0])


def of_samples(files: Sequence[Node]) -> list[tuple[object, Any]]:
    """The labels or masks of samples as one array, from one file for all or from one for each."""
    if len(files) < 2:
        return [(file, single_array(file, "labels")) for file in files]
    stacked = samples.Stacked.of(title_of(files), files)
    return [(stacked.name, stacked.read(stacked.keys[0]))]


class _Unnamed(Origin):
    """Labels from elsewhere have no key that `fields=` could name."""

    @property
    def as_field(self) -> str:
        return "labels=False, and add it with source.with_fields(target=np.load(file))"


def add_labels(parts: list[Part], found: list[tuple[Any, Any]], request: ArrayOptions) -> None:
    """Gives parts the labels that were found in files, or the array that the user has given."""
    if is_given := is_array(request.labels):
        found = [("the array given as labels=", np.asarray(request.labels))]
    for part, (name, labels) in zip(parts, _for_each(parts, "labels", found), strict=False):
        if is_given and labels.ndim == 2 and labels.dtype.kind in "fV" and labels.shape[1] > 1:
            part.fields["label"] = labels  # Soft labels stay as they are.
        else:
            part.labels, part.origin = labels, _Unnamed(name, KEY)
        part.name += "" if is_given else f" with {name}"
        unread = tuple(key for key in part.notes.get("unread_fields", ()) if key != "label")
        part.notes |= {"labels": str(name), "unread_fields": unread}


def add_masks(parts: list[Part], found: list[tuple[Any, Any]]) -> None:
    """Gives parts the masks that were found in files, as the field `mask`."""
    for part, (_, masks) in zip(parts, _for_each(parts, "masks", found), strict=False):
        part.fields["mask"], part.masks = masks, ["mask"]


def _for_each(parts: list[Part], option: str, found: list[tuple[Any, Any]]) -> list[Any]:
    """Each part's named array: one of its own, or its cut of one for all rows."""
    if len(found) == 1 < len(parts):
        name, values, ends = found[0][0], in_memory(found[0][1]), np.cumsum(list(map(len, parts)))
        if len(values) != ends[-1]:
            raise DataError(
                f"{parts[0].name}: the fields differ in length: {name} has {len(values)} {option}, "
                f"and the parts have {ends[-1]} rows. Give one for each row."
            )
        return [(name, rows) for rows in np.split(values, ends[:-1])]
    if found and len(found) != len(parts):
        raise DataError(
            f"{parts[0].name}: {option}= names {len(found)} files for {len(parts)} of images. "
            "Give one for each, or one for all rows."
        )
    return found

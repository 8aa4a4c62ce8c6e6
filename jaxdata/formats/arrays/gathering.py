"""Gathers the array files of a load, in any container: as parts or as samples, with their company.

The company of some data is the files that hold its labels or its masks. Each has a single array.
"""

import collections
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxdata.data.columns import FieldSpec, is_number
from jaxdata.data.source import Source
from jaxdata.errors import DataError
from jaxdata.formats import paths, shards
from jaxdata.formats.arrays import numpy_files
from jaxdata.formats.arrays.named import KEY
from jaxdata.formats.arrays.parts import ArrayOptions, Part, axes_of, in_memory, joined, side_of
from jaxdata.formats.meaning import Origin
from jaxdata.formats.options import is_array
from jaxdata.formats.shard_names import form_of, shared_folder, words_of
from jaxdata.formats.split_names import choose_split, refuse_split, split_role
from jaxdata.io.tree import Node, title_of

_PART = re.compile(r"(?<![a-z])(part|shard|chunk|batch|rank|fold)s?(?![a-z])|\d[-_]of[-_]\d", re.I)
LABEL = re.compile(r"(?<![a-z])(labels?|y|cls|class(es)?|targets?)(?![a-z])|^arr_1$", re.I)
_MOST_PROBED = 16
_LONGEST_SAMPLE = 8192  # No embedding, caption or image has a longer first axis.
_MOST_CHANNELS = 16
# The files of CIFAR-10-C and its kin all hold the same images, each with another corruption.
_CORRUPTION = re.compile(
    r"\w+_(noise|blur)|snow|frost|fog|brightness|contrast|elastic_transform|pixelate"
    r"|jpeg_compression|spatter|saturate"
)
# The words in which the names of images, their labels and their masks differ.
_ROLE = re.compile(
    r"[xy]|data|cls|class(es)?|(image|img|input|sample|feature|latent|embedding|label|target|mask)s?"
)


def load(container: Any, files: Sequence[Node], request: ArrayOptions) -> Source:
    """Loads the files of a glob or a list. `container` is a subclass of `NamedArrays`."""
    found = Gathered(container, files, request)
    title, data, split = title_of(found.data), found.data, request.split
    if not found.are_samples(title):
        return found.of_parts(data)
    if data[0].pattern or split:  # Files that are named one by one are a choice.
        names = [file.name if split_role(file.name) else file.parent.name for file in data]
        split, places = of_split(title, names, split)
        if request.split is None and len(places) < len(data):
            raise DataError(f"{title}: the files are named for several splits. Pass {split=}.")
        data = [data[place] for place in places]
    if data[0].pattern and (problem := unlike_names(data, request)):
        raise DataError(f"{title}: {problem} If each is one sample, pass sample_per_file=True.")
    labels = found.labels_of(title, data)
    part = numpy_files.Stacked(title, lambda: data).part(beside(labels, request).but(split=None))
    part.notes["split"] = split
    return source_of([part], request, of_samples(labels), of_samples(found.masks, "masks"))


class Gathered:
    """The files that a load has met, sorted by what they hold.

    Attributes:
      data: The files of images or features.
      labels: The files that `labels=` names or, without that option, that look like labels.
      masks: The files that `masks=` names.
      met: All that are not data, whether they are used or not.
    """

    def __init__(self, container: Any, files: Sequence[Node], request: ArrayOptions) -> None:
        self.container, self.request = container, request
        if request.sample_per_file and not container.holds_samples:
            raise DataError(f"{files[0]}: sample_per_file=True is for npy, npz and safetensors.")

        def named(option: Any) -> list[Node]:
            is_spec = not (option is None or option is False or is_array(option))
            return paths.nodes(option, files[0].tree) if is_spec else []

        labels = named(request.labels)
        self.masks = named(request.masks) if container.is_bare and request.masks else []
        taken = {x.resolve() for x in labels + self.masks}
        names = {x.name for x in labels + self.masks}  # These spare most files the resolving.
        rest = [x for x in files if not (x.name in names and x.resolve() in taken)] or files
        met = _label_files(rest) if container.holds_samples else {}
        met = met if len(met) < len(rest) else {}  # Labels without any data are the data.
        self.data = [file for file in rest if file not in met]
        self.labels = list(met) if request.labels is None else labels
        self.met = {*files} - {*self.data}

    def are_samples(self, title: object, folder: Node | None = None) -> bool:
        """Whether each file is one sample, as docs/arrays.md decides. A doubt is an error.

        A `folder` is read as samples more readily than a glob or a list, which usually name parts.
        """
        files, said = self.data, self.request.sample_per_file
        if said is not None or not (self.container.holds_samples and (folder or files[1:])):
            return bool(said)
        names = [str(file).removeprefix(f"{folder}/") if folder else file.name for file in files]
        homes = {name.rpartition("/")[0] for name in names}
        last = {home.rpartition("/")[2] for home in homes}
        has_classes = sum(not (split_role(x) or _PART.search(x)) for x in last if x) > 1
        if files[1:] and not has_classes and (by_labels := self._labels_each_file()) is not None:
            return by_labels
        guessed = _guess(files, self.request, bool(folder))
        if has_classes and not guessed and not all(map(_PART.search, names)):
            # Files in class folders are samples, unless each may have a whole class or many rows.
            guessed = (guessed is None and len(homes) < len(files)) or None
        elif folder and len(set(map(split_role, names))) == len(names):
            # The only file of a split holds all of its rows, unless it looks like one image.
            guessed = None if guessed else False
        if guessed is None and (shape := _main_shape(file := _typical(files))):
            raise DataError(
                f"{title}: {file.name} has an array of shape {shape}, which may be one sample, or "
                f"{shape[0]} rows of a larger array. Pass sample_per_file=True for one row for "
                "each file, or sample_per_file=False to join the files along their first axis."
            )
        return guessed is not False  # A single number has no rows.

    def _labels_each_file(self) -> bool | None:
        """Whether there is a label for each file, and not for each row. None if both may be so."""
        if not (self.labels or is_array(self.request.labels)):
            return None
        shape = _main_shape(self.data[0])
        labels = _main_shape(self.labels[0]) if self.labels else (len(self.request.labels),)
        if len(self.labels) > 1:
            return labels in ((), (1,)) and labels != shape[:1]
        if labels[:1] != (len(self.data),):
            return False
        return None if shape[:1] in ((1,), labels[:1]) or len(shape) > 3 else True

    def labels_of(self, title: object, chosen: Sequence[Node]) -> list[Node]:
        """The label files of some of the data. Files that may or may not be theirs are an error."""
        if self.request.labels is not None or not self.labels:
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

    def of_parts(self, given: Sequence[Node]) -> Source:
        """Joins files that each hold many rows. `given` is `data`, or the folder that has it."""
        title, request, container = title_of(given), self.request, self.container
        named = {file for file in self.data if container.is_bare and "mask" in file.name.lower()}
        masks = _twins([file for file in self.data if file not in named], named)
        others = self.met | set(masks.values())
        data, given = ([file for file in some if file not in others] for some in (self.data, given))
        self.data = data  # Files of masks have no labels of their own.
        is_named = request.labels is not None and len(self.labels) == 1 and given == data
        may_share = (
            (is_named or any(_CORRUPTION.fullmatch(file.stem) for file in data))
            and len({form_of(file.name) for file in data}) > 1
            and not any(split_role(file.name) for file in data)
            and len({file.parent for file in data}) == 1
        )
        split, chosen = shards.of_split(
            [file.parent / file.name for file in data] if may_share else given,  # As if named.
            request.split,
            container.files_in if given == data else lambda folder: data,
            holds_splits=not container.is_bare,
            company=others,
        )
        if request.masks is None and (own := _own(title, chosen, masks, "masks")):
            raise _unnamed(title, "masks", own, chosen[0])
        files = self.labels_of(title, chosen)

        def read(file: Node) -> Part:
            arrays, asked = container(file), beside(files, request)
            # The split may be in the file's name, or else in its keys.
            part = arrays.part(asked.but(split=None) if split and not arrays.splits else asked)
            part.notes["split"] = part.notes.get("split") or split
            return part

        chosen[0].tree.will_read([*chosen, *files, *self.masks])
        parts = chosen[0].tree.each(read, chosen)
        labels = arrays_in(files)
        if len(labels) == 1 < len(parts) and labels[0][1].shape[:1] == (len(parts[0]),):
            # A numbered file, such as label-0.npy, has the labels of one part and not of each.
            if not (may_share or files[0].stem[-1:].isdigit()):
                raise DataError(
                    f"{files[0]} has {len(parts[0])} labels, as many as one of the {len(parts)} "
                    f"parts of {title}. Give a file for each part, or one for all rows. If every "
                    f"part has these same labels, pass labels=[{str(files[0])!r}] * {len(parts)}."
                )
            labels *= len(parts) if may_share else 1
        return source_of(parts, request, labels, arrays_in(self.masks, "masks"))


def beside(label_files: Sequence[Node], request: ArrayOptions) -> ArrayOptions:
    """What to ask of the data's own files, which have no say if the labels come from elsewhere."""
    return request.but(label_key=None) if label_files or request.labels is not None else request


def arrays_in(files: Sequence[Node], option: str = "labels") -> list[tuple[object, Any]]:
    """The name and the array of each file of labels or masks."""
    found: list[tuple[object, Any]] = []
    for file in files:
        if not (arrays := numpy_files.opened(file)) or len(arrays.specs) != 1:
            raise DataError(
                f"{file} does not hold one array. In this format, {option}= takes the {option} "
                "themselves or an npy, npz, safetensors or idx file with nothing else. Read the "
                "file first, as with np.load(file)[key], and pass or save that array."
            )
        found.append((file, arrays.first()))
    return found


def of_samples(files: Sequence[Node], option: str = "labels") -> list[tuple[object, Any]]:
    """The labels or masks of samples as one array, from one file for all or from one for each."""
    if len(files) < 2:
        return arrays_in(files, option)
    stacked = numpy_files.Stacked(title_of(files), lambda: files)
    return [(stacked.name, stacked.first())]


def source_of(parts: list[Part], request: ArrayOptions, labels: Any, masks: Any = ()) -> Source:
    """Joins parts, with the named arrays of `labels` and `masks` from other files, if any."""
    for part, (_, values) in zip(parts, _for_each(parts, "masks", masks), strict=False):
        part.fields["mask"], part.masks = values, ["mask"]
    if is_given := is_array(request.labels):
        labels = [("the array given as labels=", np.asarray(request.labels))]
    for part, (name, values) in zip(parts, _for_each(parts, "labels", labels), strict=False):
        if is_given and values.ndim == 2 and values.dtype.kind in "fV" and values.shape[1] > 1:
            part.fields["label"] = values  # Soft labels stay as they are.
        else:
            part.labels, part.origin = values, _Unnamed(name, KEY)
        part.name += "" if is_given else f" with {name}"
        unread = tuple(key for key in part.notes.get("unread_fields", ()) if key != "label")
        part.notes |= {"labels": str(name), "unread_fields": unread}
    return joined(parts, request)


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


class _Unnamed(Origin):
    """Labels from elsewhere have no key that `fields=` could name."""

    @property
    def as_field(self) -> str:
        return "labels=False, and add it with source.with_fields(target=np.load(file))"


def _split_of(file: Node) -> str | None:
    return split_role(file.name) or split_role(file.parent.name)


def _label_files(files: Sequence[Node]) -> dict[Node, None]:
    """The files that hold the labels of the others, going by their names and their shapes."""
    named, data = collections.defaultdict(list), []
    top = len(shared_folder(files))  # The name of a folder that holds them all tells none apart.
    for file in files:
        if LABEL.search(file.stem) or str(file.parent)[top:].lower().endswith("labels"):
            named[file.parent, form_of(file.name)].append(file)
        else:
            data.append(file)

    def are_labels(like: list[Node]) -> bool:
        found = [specs_of(file).values() for file in (like[0], *data[:1])]
        if any(len(specs) != 1 for specs in found) or len(like) == len(files):
            return False  # Files with several arrays have their labels among those.
        if like[0].stem == "labels" or not data:
            return like[0].stem == "labels"
        shape, other = (spec.shape for specs in found for spec in specs)
        is_like_data = len(shape) == len(other) and shape[1:] == other[1:]
        return len(shape) < 3 and not (is_like_data or _is_mask_of(shape, other))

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


def _guess(files: Sequence[Node], request: ArrayOptions, in_folder: bool) -> bool | None:
    """Whether files are single samples, going by their names and shapes. None if both may be so."""
    if all(_PART.search(file.name) for file in files) or not (first := specs_of(_typical(files))):
        return False
    labels = [key for key in first if key == request.label_key or LABEL.search(key)]
    numbers = [key for key in first if is_number(first[key].dtype) and key not in labels]
    main = max(numbers or first, key=lambda key: np.prod(first[key].shape))
    main = next((key for key in first if key == request.image_key), main)
    shape, dtype = first[main]
    is_latent = in_folder and dtype.kind not in "iu" and _has_few_channels(shape)
    for count in (first[k].shape[:1] for k in labels if not _is_mask_of(first[k].shape, shape)):
        if count and (count == shape[:1] or (count == shape[-1:] and len(shape) > 3)):
            return None if is_latent else False  # A one-hot label may be as long as the channels.
        if count in ((), (1,)):
            return True
    if not shape or len(shape) > 3 or not 1 < shape[0] <= _LONGEST_SAMPLE:
        return not shape
    if request.layout is not None:
        return len(shape) == 3 and "C" in axes_of(files[0], request.layout)
    is_image = request.image_key is not None and dtype.kind in "iu"
    if is_image and len(shape) < 3:
        is_flat = (
            shape[1:] and shape[0] != shape[1] and (side_of(shape[1], 1) or side_of(shape[1], 3))
        )
        return None if is_flat else len(shape) == 2
    if is_image and shape[2] in (1, 3, 4):
        return True
    if is_image and not _may_have_bands(shape, _MOST_CHANNELS if in_folder else 4):
        return False  # They are grey images, `[N, H, W]`.
    probed = dict.fromkeys([*files[:_MOST_PROBED], files[-1]])
    *most, last = (specs_of(file).get(main, first[main]).shape for file in probed)
    is_even = set(most) <= {shape}
    if is_even and last[1:] == shape[1:] and last < shape and (most[1:] or not in_folder):
        return False  # The last part is usually shorter.
    return True if is_latent and is_even and last == shape else None


def specs_of(file: Node) -> Mapping[str, FieldSpec]:
    """The shape and dtype of each array in a file that may be a sample, by key."""
    return arrays.specs if (arrays := numpy_files.opened(file)) else {}


def _main_shape(file: Node) -> Any:
    """The shape of a file's largest array."""
    return max((spec.shape for spec in specs_of(file).values()), key=np.prod, default=())


def _typical(files: Sequence[Node]) -> Node:
    """A file with the usual kind of name, and so not one such as stats.npz."""
    forms = [form_of(file.name) for file in files[:_MOST_PROBED]]
    return files[forms.index(max(forms, key=forms.count))]


def _has_few_channels(shape: tuple[int, ...]) -> bool:
    """Whether a shape is that of one latent, such as `[4, 32, 32]` or `[32, 32, 4]`."""
    ordered = shape if shape[:1] <= shape[-1:] else shape[::-1]
    return len(shape) == 3 and ordered[0] <= _MOST_CHANNELS <= min(ordered[1:])


def _may_have_bands(shape: tuple[int, ...], most_first: int) -> bool:
    """Whether three axes may be one image with any number of channels, first or last."""
    first, middle, last = shape
    return first <= most_first or (middle != last and (first == middle or last <= _MOST_CHANNELS))


def _is_mask_of(shape: tuple[int, ...], image: tuple[int, ...]) -> bool:
    """Whether an array has one value for each pixel of a single image."""
    return len(shape) == 2 and shape in (image[:2], image[-2:])


def of_split(title: object, names: Sequence[str], split: Any) -> tuple[str | None, list[int]]:
    """The split and the places of its samples, if each name shows one, as `test_7.npy` does."""
    places = collections.defaultdict(list)
    for place, name in enumerate(names):
        places[split_role(name) or ""].append(place)
    if "" in places:
        refuse_split(title, split)
        return None, list(range(len(names)))
    split = choose_split(title, split, places)
    return split, places[split]


def unlike_names(files: Sequence[Node], request: ArrayOptions) -> str | None:
    """Says so if files that nothing else ties together differ in more than their numbers."""
    sets = {form_of(file.name): file.name for file in files}
    if len(sets) == 1 or request.sample_per_file or request.masks is False:
        return None
    return (
        f"The names of the files differ in more than their numbers, as in {[*sets.values()][:4]}, "
        "so they may be unrelated arrays. Load one kind with a glob that matches only those."
    )

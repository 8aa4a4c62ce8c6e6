"""The usual headings of a label file's columns. Case, spaces and underscores do not count."""

import re
from collections.abc import Callable, Collection, Sequence

from jaxdata.codecs import images

# A folder of latents has an array file in place of each image.
_SUFFIXES = (*images.SUFFIXES, ".npy", ".npz", ".safetensors")
CONDITION = "condition"
KAGGLE_BOXES = "PredictionString"  # Each cell is a synset and its box, once for each object.
# Hugging Face's headings for image files. The prefix is the field's name.
HUB_FILES = re.compile(r"(?:(.+)_)?file_names?")


def _like(pattern: str) -> Callable[[str], bool]:
    matches = re.compile(pattern).fullmatch
    return lambda heading: bool(matches(re.sub(r"[\W_]", "", heading.lower())))


is_file = _like(r"(file|image|img|photo)(id|name|path|file|filename)?s?|id|path|fname")
# A column that numbers the rows, as the one that pandas adds does.
is_index = _like(r"|index|idx|unnamed\d+")
# A column that describes each image, and so holds no classes.
is_text = _like(rf"(te?xt|caption|prompt|description|sentence)s?|{CONDITION}")
# Bookkeeping, which gives way to any other column as the label.
is_aside = _like(r"(note|comment|remark)s?|split|k?fold|width|height|url|licen[sc]e|date")
# The first cell of a spreadsheet's sum of the rows above it.
is_sum = _like(r"(grand|sub)?totals?|sum")
_is_label = _like("labels?")
_is_class = _like(r"(labels?|class|classes|category|target)(id|idx|index|name)?|synset|wnid")


def has_image_suffix(cell: str) -> bool:
    """Returns whether a cell ends as an image file's name does."""
    return cell.lower().endswith(_SUFFIXES)


def label_rank(heading: str) -> int:
    """Returns 2 for "label", 1 for other usual headings of labels, and else 0."""
    return _is_label(heading) + (heading == KAGGLE_BOXES or _is_class(heading))


def header_score(cells: Sequence[str], named: Collection[str]) -> int:
    """Counts the cells that are usual headings, or that the user `named`, in lower case."""
    starts_with_id = re.search(r"[\d.]", cells[0]) and not is_index(cells[0])
    if len(cells) < 2 or (starts_with_id and 2 not in map(label_rank, cells)):
        # This is a title, or a row whose class is "target".
        return sum(cell.lower() in named for cell in cells)
    return sum(c.lower() in named or is_file(c) or label_rank(c) > 0 or is_text(c) for c in cells)

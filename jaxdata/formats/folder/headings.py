"""The usual headings of a label file's columns. Case, spaces and underscores do not count."""

import re
from collections.abc import Collection, Sequence

CONDITION = "condition"
KAGGLE_BOXES = "PredictionString"  # Each cell is a synset and its box, once for each object.

_FILE = re.compile(r"(file|image|img|photo)(id|name|path|file|filename)?s?|id|path|fname")
_LABEL = re.compile(r"(label|class|classes|category|target)(id|idx|index|name)?|synset|wnid")
_TEXT = re.compile(rf"(te?xt|caption|prompt|description|sentence)s?|{CONDITION}")
_ASIDE = re.compile(r"(note|comment|remark)s?|split|k?fold|width|height|url|licen[sc]e|date")
_SUM = re.compile(r"(grand|sub)?totals?|sum")
# Hugging Face's headings for image files. The prefix is the field's name.
HUB_FILES = re.compile(r"(?:(.+)_)?file_names?")
_INDEX = re.compile(r"|index|idx|unnamed\d+")


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def is_file(heading: str) -> bool:
    """Returns whether such a column usually names images."""
    return bool(_FILE.fullmatch(_plain(heading)))


def is_index(heading: str) -> bool:
    """Returns whether such a column usually numbers the rows, as the one that pandas adds does."""
    return bool(_INDEX.fullmatch(_plain(heading)))


def is_text(heading: str) -> bool:
    """Returns whether such a column usually describes each image, and so holds no classes."""
    return bool(_TEXT.fullmatch(_plain(heading)))


def is_aside(heading: str) -> bool:
    """Returns whether such a column is bookkeeping, and so gives way to any other as the label."""
    return bool(_ASIDE.fullmatch(_plain(heading)))


def is_sum(name: str) -> bool:
    """Returns whether a row that starts so is a spreadsheet's sum of the rows above it."""
    return bool(_SUM.fullmatch(_plain(name)))


def label_rank(heading: str) -> int:
    """Returns 2 for "label", 1 for other usual headings of labels, and else 0."""
    if _plain(heading) in ("label", "labels"):
        return 2
    return int(heading == KAGGLE_BOXES or bool(_LABEL.fullmatch(_plain(heading))))


def header_score(cells: Sequence[str], named: Collection[str]) -> int:
    """Counts the cells that are usual headings, or that the user `named`, in lower case."""
    starts_with_id = re.search(r"[\d.]", cells[0]) and not is_index(cells[0])
    if len(cells) < 2 or (starts_with_id and 2 not in map(label_rank, cells)):
        # This is a title, or a row whose class is "target".
        return sum(cell.lower() in named for cell in cells)
    return sum(c.lower() in named or is_file(c) or label_rank(c) > 0 or is_text(c) for c in cells)

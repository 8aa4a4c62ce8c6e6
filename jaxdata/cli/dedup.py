"""Finds exact and near copies of images, and stores for each row whether to keep it.

A near copy may be flipped, shifted by up to 4 pixels (by an eighth, if it is larger than 32),
resized or compressed again. A row is dropped if it copies an earlier row, or any row of --against.
To use the result: judged = jd.load(data).joined("keep"), and then judged.subset(judged["keep"]).
For data whose rows cannot move, the numbers of the rows to keep are also written, to keep.npy.

Examples:
  jaxdata dedup --data=sample --against=sample --against_split=test
  jaxdata dedup --data=generated --against=tfds:cifar10 --nowithin --out=unseen
  jaxdata dedup --data=generated --joined=scores --top_k=5000
"""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags

from jaxdata.cli import choosing, common, picture
from jaxdata.copies.finder import PROBES, THRESHOLD, Finder, Matches
from jaxdata.copies.neighbours import CELL_ROWS
from jaxdata.data.source import Source, name_of
from jaxdata.errors import number_between, whole_number
from jaxdata.formats import loading
from jaxdata.io.remote import RemoteTree
from jaxdata.results import joining
from jaxdata.store.manifest import PARTS
from jaxdata.store.reader import is_store

_DRAWN_PAIRS = 8
_MAKER = "jaxdata dedup"


def define_flags(values: flags.FlagValues) -> None:
    common.define_data_flags(values)
    choosing.define_flags(values, "data")
    for name, default, purpose in (
        ("against", None, "Other data, such as the test set, whose copies are dropped."),
        ("against_split", None, "Its split; by default the validation split, or else the test."),
        ("against_options", "{}", "Its options of jd.load, as JSON."),
        ("out", "keep", "The folder for the verdict. Row numbers go to its name with .npy."),
        ("picture", "copies.png", "The file for the picture of the closest pairs."),
    ):
        flags.DEFINE_string(name, default, purpose, flag_values=values)
    flags.DEFINE_bool("within", True, "Look for copies within --data too.", flag_values=values)
    threshold = "The largest distance of a copy, from 0 to 1. Larger finds more, and errs more."
    flags.DEFINE_float("threshold", THRESHOLD, threshold, flag_values=values)
    probes = f"How many groups of about {CELL_ROWS} similar rows each row is compared with."
    flags.DEFINE_integer("probes", PROBES, probes, flag_values=values)


def run(values: flags.FlagValues) -> None:
    out, numbers, page = _outputs(values)
    threshold = number_between("--threshold", values.threshold)
    probes = whole_number("--probes", values.probes, 1, 256)
    if not (values.within or values.against):
        raise ValueError("--nowithin leaves nothing to look for. Give --against too.")
    if not values.against and (values.against_split or values["against_options"].present):
        raise ValueError("--against_split and --against_options need --against, the other data.")
    storage_options = common.load_options(values).get("storage_options")
    source = choosing.chosen(values, common.load_source(values), storage_options)
    may_move = _rows_may_move(values, storage_options)
    if may_move and values.out.lower().endswith(".npy"):
        raise ValueError(
            f"--out={numbers} would hold row numbers, which would come to mean other images if "
            f"this data changed. Give --out={out}, and use source.joined({str(out)!r})."
        )
    others = [_load_against(values)] if values.against else []
    finder = Finder([source, *others], probes)
    print(picture.printable(f"{name_of(source)}: {len(source):,} rows"))
    data = finder.describe(source)
    searches = [(name_of(s), s, finder.across(data, finder.describe(s))) for s in others]
    searches += [("earlier rows", source, finder.within(data))] if values.within else []
    keep = np.ones(len(source), bool)
    sections: dict[str, list[picture.Pair]] = {}
    for name, other, matches in searches:
        is_copy, exact = matches.distance <= threshold, int(matches.is_exact.sum())
        keep &= ~is_copy
        line = (
            f"copies of {name}: {exact:,} exact and {int(is_copy.sum()) - exact:,} near, of "
            f"{len(np.unique(matches.row[is_copy])):,} of those {len(other):,} rows"
        )
        print(" ", picture.printable(line))
        sections |= _sections(picture.printable(name[-70:]), source, other, matches, threshold)
    joining.save_results(source, {"keep": keep}, out, _MAKER)
    print(f"Wrote {out}, which keeps {int(keep.sum()):,} rows")
    if may_move:
        numbers.unlink(missing_ok=True)  # A script must not go on to use those of an earlier run.
    else:
        with open(numbers, "wb") as file:
            np.save(file, np.flatnonzero(keep))
        print(f"Wrote {numbers}, with the {int(keep.sum()):,} rows to keep")
    picture.save(picture.draw_pairs(sections), page)
    print(f"Wrote {page}")


def _rows_may_move(values: flags.FlagValues, storage_options: Any) -> bool:
    """Whether new data could come before old rows. It cannot in one file, or in one store."""
    if values.joined or values.top_k:
        return True
    if loading.is_name(values.data):
        return False
    node = RemoteTree(storage_options).at(values.data)
    return not (node.is_file() or (is_store(node) and not (node / PARTS).is_dir()))


def _outputs(values: flags.FlagValues) -> tuple[Path, Path, Path]:
    """Checks the places to write before the work begins, so that it is not in vain."""
    out, page = Path(values.out).expanduser(), Path(values.picture).expanduser()
    numbers = out if out.suffix.lower() == ".npy" else Path(f"{out}.npy")
    if page.suffix.lower() != ".png":
        raise ValueError(f"--picture={page} must end in .png.")
    for flag, path, is_ours in (
        ("out", numbers, _holds_row_numbers),
        ("out", numbers.with_suffix(""), _holds_verdict),
        ("picture", page, picture.is_ours),
    ):
        if not (is_ours(path) if path.exists() else path.parent.is_dir()):
            raise ValueError(
                f"--{flag} leads to {path}, which must be new and in a local folder that exists, "
                "or an earlier result of this command."
            )
    return numbers.with_suffix(""), numbers, page


def _holds_verdict(path: Path) -> bool:
    if is_store(path):
        results = joining.Results.at(path, {})
        return not results or results.identity == joining.identity_field(_MAKER)
    return path.is_dir() and not any(path.iterdir())


def _holds_row_numbers(path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError):
        rows = np.lib.format.open_memmap(path, "r")
        return rows.ndim == 1 and rows.dtype == np.int64 and bool((rows[1:] > rows[:-1]).all())
    return False


def _load_against(values: flags.FlagValues) -> Source:
    options = common.load_options(values, "against_options")
    if values.against_split:
        return loading.load(values.against, values.against_split, **options)
    return loading.load_for(values.against, train=False, **options)


def _sections(
    name: str, source: Source, other: Source, matches: Matches, threshold: float
) -> dict[str, list[picture.Pair]]:
    """The closest pairs, and those on both sides of the threshold, by which to judge it."""

    def pair(row: int) -> picture.Pair:
        match, distance = int(matches.row[row]), float(matches.distance[row])
        images = source.select("image")[row]["image"], other.select("image")[match]["image"]
        how = "exact" if matches.is_exact[row] else f"{distance:.3f}"
        return picture.Pair(images, (f"#{row}", f"#{match}: {how}"), distance <= threshold)

    order = np.argsort(matches.distance, kind="stable")[: np.count_nonzero(matches.row >= 0)]
    edge = max(int(np.sum(matches.distance <= threshold)) - _DRAWN_PAIRS // 2, _DRAWN_PAIRS)
    chosen = {
        f"Closest to {name}; copies are orange": order[:_DRAWN_PAIRS],
        f"Around the threshold, against {name}": order[edge : edge + _DRAWN_PAIRS],
    }
    return {title: list(map(pair, rows.tolist())) for title, rows in chosen.items() if len(rows)}

"""Tells which folders of a tree are splits, wrappers or chunks, and so are not classes."""

import itertools
import re
from collections.abc import Iterator, Sequence

from jaxdata.errors import DataError
from jaxdata.formats.folder.company import is_named_for_masks
from jaxdata.formats.folder_tree import Folder
from jaxdata.formats.split_names import is_plain, split_role, subject, without_role
from jaxdata.io.tree import natural

# Names that say how files are stored, or what kind they are, and not what they show.
STORAGE = re.compile(
    r"(jpe?g|png)?_?(image|img)s?([-_ ]?\d+)?|jpe?gs?|pngs?|masks|annotations|labels"
    r"|inputs?|gt|ground.?truth|[hl]r|thumb(nail)?s"
    r"|(.*[-_ ])?(part|chunk|shard|batch|fold|split)[-_ ]?\d+"
    r"|(?-i:1\d\d[A-Z_]{5})",  # Cameras fill 100CANON, and then 101CANON.
    re.IGNORECASE,
)
# Names that are those of splits without labels if they stand beside one with a usual name.
FURTHER_SPLIT = re.compile(
    r"(.*[-_ ])?(unlabell?ed|unsup\w*|extra|pred(ict(ions?)?)?|inference|query|gallery|public"
    r"|private)[-_ ]?\d*",
    re.IGNORECASE,
)
_ZEROS = str.maketrans("123456789", "0" * 9)
_DATE = re.compile(r"(19|20)\d\d([-_.]?\d\d){0,2}")
# What file managers add to the name of a copy.
_COPY = re.compile(r"( - copy| copy)?( ?\(\d+\))?$| copy \d+$", re.IGNORECASE)


def level_of(top: Folder, classes: set[str]) -> Folder:
    """Goes down through the folders that only wrap the class folders or the images."""
    chain = []
    for folder in wrapped(top):
        if classes & set(folder.filled):
            return folder
        chain.append(folder)
    if len(chain) == 1 or len(chain[-1].filled) > 1:
        return chain[-1]
    # A lone folder of images is a class, unless its name or its company says otherwise.
    parent, last = chain[-2:]
    others = (parent.node / name for name in parent.entries(parent.node)[0] if name != last.name)
    is_storage = STORAGE.fullmatch(last.name) or last.name == parent.name
    is_outer = last.is_zipped and parent.name.lower().endswith(".zip")
    return last if is_storage or is_outer or any(any(parent.entries(x)) for x in others) else parent


def wrapped(folder: Folder) -> Iterator[Folder]:
    """Yields a folder, and goes on down for as long as all its images are in one subfolder."""
    yield folder
    while not folder.images and len(folder.filled) == 1:
        yield (folder := next(iter(folder.filled.values())))


def innermost(folder: Folder) -> Folder:
    return [*wrapped(folder)][-1]


def splits_in(folder: Folder, asked: str | None = None, is_labelled: bool = False) -> list[str]:
    """Returns the subfolders with images if they are splits, and nothing if they may be classes.

    Splits differ only in the split's name, or have classes in common. So seg_train and seg_test
    are splits, but bullet_train and test_tube are not, and nor are car and train.
    """
    inner = folder.filled
    if not (named := list(filter(split_role, inner))) and asked not in inner:
        return []
    # train_masks/ is no split beside train/, but seg_train/ is one if it stands alone.
    taken = {None, *(split_role(name) for name in named if not is_named_for_masks(name))}
    masks = {x for x in inner if is_named_for_masks(x) and split_role(x) in taken}
    names = [name for name in inner if name not in masks or FURTHER_SPLIT.fullmatch(name)]
    named = [name for name in names if split_role(name)]
    classes = {name: set(innermost(inner[name]).filled) for name in names}
    usual, roles = list(filter(is_plain, named)), set(map(split_role, named))
    has_classes = any(inner[name].filled and not inner[name].images for name in named)

    def belongs(name: str) -> bool:
        shares = any(classes[name] & classes[other] for other in named if other != name)
        # Beside nothing but train/, a folder such as train_station may well be a class.
        is_named = split_role(name) and (len(roles) > 1 or has_classes or not subject(name))
        return bool(is_named or shares or FURTHER_SPLIT.fullmatch(name))

    is_whole = all(map(belongs, names))
    are_related = any(
        split_role(a) != split_role(b) and (subject(a) == subject(b) or classes[a] & classes[b])
        for a, b in itertools.combinations(named, 2)
    )
    if (usual and is_whole) or (are_related and (is_whole or has_classes or is_labelled or asked)):
        return names
    # Otherwise, only `split=` can make them splits.
    role = split_role(asked) if asked and is_plain(asked) else None
    wanted = [x for x in names if x == asked or (role and split_role(x) == role)]
    is_split = any(
        is_labelled or x in named_like_splits(names) or classes[x] or names == [x] == named
        for x in wanted
    )
    return names if is_split else []


def splits_beside(top: Folder) -> list[Folder] | None:
    """Returns the other splits beside a folder that is named as one, or None if it is not known."""
    node = top.node.absolute()
    if node.is_symlink() and not split_role(node.name):
        node = node.resolve()  # A link to a split's folder has the same classes as that folder.
    # Unpacking train.zip into a folder of its own name gives train/train.
    node = node.parent if node.parent.name == node.name else node
    if top.is_zipped or not split_role(node.name):
        return []
    try:
        others = top.at(node.parent).folders
    except (OSError, DataError):
        return None
    if node.name not in others:  # A server that forbids the listing may give an empty one.
        return None
    return [
        other
        for other in others.values()
        if split_role(other.name) and other.name != node.name
        if without_role(other.name) == without_role(node.name) or not subject(other.name)
        if other.holds_images
    ]


def named_like_splits(names: Sequence[str]) -> list[str]:
    """Returns those that say nothing but a split's name.

    Among other things, "train" alone is a vehicle, and "valid" is the opposite of "invalid".
    """
    like = [name for name in names if split_role(name) and not subject(name)]
    if len(like) != 1:
        return like
    opposite = re.compile(rf"(in|un|no[nt]?)[-_ ]?{re.escape(like[0])}", re.IGNORECASE)
    is_vehicle = like[0].lower() == "train" and not all(map(split_role, names))
    return [] if is_vehicle or any(map(opposite.fullmatch, names)) else like


def levels_of(top: Folder, siblings: list[Folder], is_given: bool) -> dict[str, Folder]:
    """Returns the folder that has the classes, for `top` and for each of the main splits beside it.

    The training split comes first. A split whose folders share no name with its is left out.
    `is_given` says that the load named `top` by its path.
    """
    trains = [x for x in siblings if split_role(x.name) == "train"]
    twins = [x for x in trains if without_role(x.name) == without_role(top.name)]
    usual = [x for x in trains if is_plain(x.name)]
    if split_role(top.name) == "train":
        trains = [] if is_plain(top.name) else usual
    else:
        trains = twins or usual or (trains if len(trains) == 1 else [])
    known, levels = set[str](), {}
    for split in [*trains[:1], top, *(x for x in siblings if is_plain(x.name))]:
        level = level_of(split, known)
        known = known or set(level.filled)
        if known & set(level.filled):
            levels[split.name] = level
    # A name such as test_photos does not tie a folder to the others, but shared classes do.
    is_apart = siblings and is_given and not (top.name in levels or is_plain(top.name))
    return levels_of(top, [], is_given) if is_apart else levels


def twins_in(names: Sequence[str]) -> list[str]:
    """Returns two names that differ only in case, spaces or the mark of a copy, if any do."""
    known, first = set(names), dict[str, str]()
    for name in names:
        if (original := _COPY.sub("", name)) != name and original in known:
            return [original, name]
        # A and a are two classes of letters.
        if len(name) > 1 and first.setdefault(key := name.strip().lower(), name) != name:
            return [first[key], name]
    return []


def are_chunks(names: Sequence[str]) -> bool:
    """Whether the names are such as tools give the folders that they fill in turn.

    Those are padded numbers, whole thousands, and dates.
    """
    widths = {len(name) if name.isdigit() else 0 for name in names}
    is_padded = len(widths) == 1 and min(widths) > 2 and any(name[0] == "0" for name in names)
    is_series = all(_DATE.fullmatch(x) or re.fullmatch(r"0|\d+000", x) for x in names)
    return is_padded or (is_series and len(names) > 1)


def sort_in_two_ways(names: Sequence[str]) -> bool:
    """Whether numbered names such as `7`, `class7` or `7_cat` sort otherwise than as text."""
    if len({name.translate(_ZEROS) for name in names}) == 1:  # The numbers are padded.
        return False
    starts = {match and match[1] for match in (re.match(r"(\D*)\d", name) for name in names)}
    return len(starts) == 1 and None not in starts and sorted(names, key=natural) != sorted(names)

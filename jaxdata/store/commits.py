"""The log that publishes the flushes of a data set in a bucket. docs/storage.md has the format.

Objects cannot be appended to or locked, so each flush uploads its rows as stores of their own. They
count once a numbered file of the log names them, and only one writer can create each such file.
"""

import dataclasses
import json
import re
import secrets

from jaxdata.errors import DataError
from jaxdata.io.tree import Node
from jaxdata.store import manifest
from jaxdata.store.manifest import PARTS

VERSION = 1
# It sorts before every part, so a listing that has a commit also has the stores that it names.
LOG = f"{PARTS}/+log"
_FILE = re.compile(r"\d{10}\.json")
_STORE = re.compile(r"([\w.+=@-]*)~(\d+)~[0-9a-f]{16}", re.ASCII)


@dataclasses.dataclass(frozen=True)
class Commit:
    """One flush.

    Attributes:
      part: The name of the part, or "" for the data set's own rows.
      stores: The folders in `PARTS` that hold the new rows, in order.
      rows: How many rows the part has with them.
    """

    part: str
    stores: tuple[str, ...]
    rows: int

    def as_bytes(self) -> bytes:
        """The content of its file."""
        return json.dumps({"version": VERSION, **vars(self)}).encode()

    @classmethod
    def parse(cls, where: str, data: bytes) -> "Commit":
        """Checks the content of the file that messages call `where`."""
        try:
            fields = json.loads(data)
            if fields["version"] <= VERSION:
                found = cls(fields["part"], tuple(fields["stores"]), fields["rows"])
                if set(map(part_of, found.stores)) != {found.part} or type(found.rows) is not int:
                    raise ValueError(f"not a valid commit: {fields}")
                return found
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise manifest.DamagedError(f"{where} is damaged ({error}). Restore it.") from None
        raise DataError(f"{where} has the newer version {fields['version']}. Upgrade jaxdata.")


def file_name(number: int) -> str:
    """The path of a commit's file within the data set."""
    return f"{LOG}/{number:010}.json"


def count(names: list[str]) -> int:
    """How many commits there are, given the names of the files in `LOG`."""
    return sum(bool(_FILE.fullmatch(name)) for name in names)


def store_name(part: str, first_row: int) -> str:
    """A fresh name for the store that has a part's rows from `first_row` on."""
    return f"{part}~{first_row}~{secrets.token_hex(8)}"


def part_of(store: str) -> str | None:
    """The part that a `store_name` is for, or None for a folder of any other name."""
    return found[1] if (found := _STORE.fullmatch(store)) else None


def first_row_of(store: str) -> int:
    """The `first_row` of a `store_name`."""
    return int(store.split("~")[1])


def read(root: Node) -> list[Commit]:
    """The commits of a data set, oldest first."""
    names = [child.name for child in (root / LOG).scan()] if (root / LOG).is_dir() else []
    files = [root / file_name(number) for number in range(count(names))]
    if missing := next((file for file in files if not file.is_file()), None):
        raise manifest.DamagedError(
            f"{missing} is missing, but later flushes are there. If the data set is still being "
            "copied, load it again later. Otherwise restore the file."
        )

    def parse(file: Node) -> Commit:
        return Commit.parse(str(file), file.read_bytes())

    root.tree.will_read(files)
    return root.tree.each(lambda file: file.parsed(parse), files)

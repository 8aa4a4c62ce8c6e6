"""Lists the cache's entries with their size and origin, and removes the outdated ones.

An entry is outdated if its input has changed or gone, its writer was stopped, or an older jaxdata
wrote it. Entries that are being written, and files that are not jaxdata's, always stay.

Examples:
  jaxdata cache
  jaxdata cache --prune
"""

from absl import flags
from tqdm import tqdm

from jaxdata.io import disk
from jaxdata.store import entries


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_bool("prune", False, "Remove the outdated entries.", flag_values=values)


def run(values: flags.FlagValues) -> None:
    found = entries.scan()
    if values.prune:
        with disk.explained():
            removed = list(entries.remove_outdated(found))
        for entry in removed:
            print(f"Removed {_line(entry)}")
        print(f"Removed {_total(removed)}.")
        found = entries.scan()
    else:
        for entry in found:
            print(_line(entry))
    print(f"The cache in {disk.root()} has {_total(found)}.")
    if outdated := [entry for entry in found if entry.outdated]:
        print(f"Outdated: {_total(outdated)}. Remove them with: jaxdata cache --prune")


def _line(entry: entries.CacheEntry) -> str:
    # A file's name can hold control characters, which a terminal would obey.
    names = [name if name.isprintable() else ascii(name) for name in entry.names]
    state = f"  [outdated: {entry.outdated}]" if entry.outdated else ""
    state = "  [being written]" if entry.busy else state
    place = entry.path.relative_to(disk.root())
    return f"{_size(entry.size):>7}  {place}  {', '.join(names) or '-'}{state}"


def _total(some: list[entries.CacheEntry]) -> str:
    count = "1 entry" if len(some) == 1 else f"{len(some):,} entries"
    return f"{count}, {_size(sum(entry.size for entry in some))}"


def _size(size: int) -> str:
    return tqdm.format_sizeof(size, "B") if size >= 1000 else f"{size}B"

"""Reads saved sources, packs and npz files in full against their checksums.

Other formats are checked as they are loaded.

Examples:
  jaxdata verify --data=packs/train
  jaxdata verify --data='generated/part-*.npz'
"""

from absl import flags

from jaxdata.cli import common
from jaxdata.errors import DataError
from jaxdata.formats import loading
from jaxdata.formats.arrays.numpy_files import Npz, verify_npz
from jaxdata.formats.paths import data_nodes, items
from jaxdata.io import copies, disk, remote, urls
from jaxdata.store import manifest
from jaxdata.store.reader import is_store, open_store, part_folders


def define_flags(values: flags.FlagValues) -> None:
    common.define_data_flags(values)
    flags.DEFINE_bool(
        "cache", False, "Check every cache entry; damaged ones get rebuilt.", flag_values=values
    )


def run(values: flags.FlagValues) -> None:
    if values.cache:
        _verify_cache()
        if not values.data:
            return
    spec = common.required(values, "data")
    if "cache_bytes" in common.load_options(values) and any(map(urls.is_url, items(spec))):
        raise DataError(
            f"{urls.shown(spec)}: verify downloads the data whole, so it cannot keep to "
            "cache_bytes. Leave that out. A stream checks the images that it fetches."
        )
    tree = remote.RemoteTree(common.load_options(values).get("storage_options"))
    paths = [] if loading.is_name(spec) else data_nodes(spec, tree)
    if not paths or not all(is_store(path) or Npz.recognises(path) for path in paths):
        options = {k: x for k, x in common.load_options(values).items() if k != "check"}
        source = loading.load(spec, values.split, **options)
        print(f"{urls.shown(spec)} has no checksums of its own. It loads: {source}")
        return
    faults = []
    for path in paths:
        try:
            if is_store(path):
                for part in part_folders(path):
                    open_store(part, verify=True)
            else:
                verify_npz(path)
            print(f"OK: {path}")
        except DataError as error:
            faults.append(str(error))
    if faults:
        raise DataError("\n".join(faults))


def _verify_cache() -> None:
    for file in sorted(disk.root().glob(f"*/{manifest.MANIFEST}")):
        try:
            open_store(file.parent, verify=True)
            print(f"OK: {file.parent}")
        except manifest.DamagedError:
            file.unlink(missing_ok=True)
            print(f"Damaged, and will be rebuilt when next used: {file.parent}")
    for entry in sorted(disk.root().glob(f"{copies.KIND}-*")):
        if copies.Copies(entry).verify():
            print(f"OK: {entry}")
        else:
            print(f"Damaged, and will be fetched when next used: {entry}")

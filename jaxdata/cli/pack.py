"""Writes a data set in jaxdata's own format. If it is stopped, the same command continues it.

Without --max_side and --quality the pixels stay as they are. With either, images are stored as
JPEGs in tiles, so that a crop decodes only the tiles beneath it.

Examples:
  jaxdata pack --data=imagenet --split=train --out=packs/train --max_side=500 --quality=90
  jaxdata pack --data='shards/train-*.tar' --out=packs/train --skip_damaged
  jaxdata pack --data=imagenet --split=val --out=s3://bucket/packs/val
  jaxdata pack --data=/mnt/shared/train --out=packs/train --quality=90 --ray=auto
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from absl import flags

from jaxdata import cluster
from jaxdata.cli import common
from jaxdata.codecs.images import PACK_SHRINKS_IT
from jaxdata.data.source import Source, table_of
from jaxdata.errors import DataError, whole_number
from jaxdata.formats import loading
from jaxdata.formats.checking import Shrinking
from jaxdata.formats.paths import items, nodes
from jaxdata.io import urls
from jaxdata.io.clients import Client
from jaxdata.io.remote import RemoteTree
from jaxdata.store.array_writer import require_replaceable
from jaxdata.store.publish import destination, place_of, stored_meta
from jaxdata.writing.packing import pack


def define_flags(values: flags.FlagValues) -> None:
    common.define_data_flags(values)
    flags.DEFINE_string("out", None, "The folder or bucket URL to write.", flag_values=values)
    flags.DEFINE_integer(
        "max_side", None, "Shrink larger images to this long side.", flag_values=values
    )
    flags.DEFINE_integer("quality", None, "JPEG quality; 90 with --max_side.", flag_values=values)
    flags.DEFINE_integer("bits", None, "The bits in use in 16-bit images.", flag_values=values)
    flags.DEFINE_bool(
        "skip_damaged", False, "Leave out damaged images, and list them.", flag_values=values
    )
    common.define_ray_flag(values)


def run(values: flags.FlagValues) -> None:
    out, data = common.required(values, "out"), common.required(values, "data")
    for name, most in (("max_side", 65_000), ("quality", 100)):
        if values[name].value is not None:
            whole_number(f"--{name}", values[name].value, 1, most)
    options: dict[str, Any] = common.load_options(values) | (
        {"skip_damaged": True} if values.skip_damaged else {}
    )
    options |= {} if values.bits is None else {"bits": values.bits}
    # Making tiles finds any damage to the main image, but too late to leave its row out.
    is_tiled = values.max_side or values.quality
    if is_tiled and not (options.get("skip_damaged") or options.get("fields")):
        options.setdefault("check", "headers")
    if values.ray is not None:
        cluster.connect(values.ray)  # A wrong address is reported before a long load.
    with destination(out, options.get("storage_options")) as folder:
        require_replaceable(folder)
        if _is_input(data, out, options.get("storage_options")):
            raise ValueError(f"--out={urls.shown(out)} is the data itself. Choose another folder.")
        source = _load(data, values.split, options, values.max_side)
        pack(
            source,
            folder,
            max_side=values.max_side,
            quality=values.quality,
            ray=values.ray,
            is_staged=isinstance(place_of(out, options.get("storage_options")), Client),
        )
        size = sum(file.stat().st_size for file in folder.iterdir())
    for line in table_of(source).notes.skipped:
        print(f"Skipped: {line}")
    print(f"Packed {len(source):,} rows into {urls.shown(out)} ({size / 1e6:,.1f} MB)")


def _load(data: str, split: str | None, options: dict[str, Any], max_side: int | None) -> Source:
    """Loads as any program would, which reuses its listing or index, unless an image is too large.

    The load is then made again, and shrinks such images as it checks them.
    """
    if max_side is None:
        return loading.load(data, split, **options)
    try:
        source = loading.load(data, split, **options)
        if not any(PACK_SHRINKS_IT in line for line in table_of(source).notes.skipped):
            return source
    except DataError as error:
        if PACK_SHRINKS_IT not in str(error):
            raise
    check = Shrinking(options.get("check", "full"))
    check.max_side = max_side
    options = options | {"check": check}
    return loading.load(data, split, **options)


def _is_input(data: str, out: str, storage_options: Mapping[str, Any] | None) -> bool:
    """Tells whether the pack would replace its own input, however each path is spelled."""
    if loading.is_name(data) or not stored_meta(out, storage_options):
        return False
    tree = RemoteTree(storage_options)

    def spelled(text: str) -> str | Path:
        return place if isinstance(place := place_of(text, storage_options), Path) else text

    found = (node for x in items(data) if not urls.is_web(x) for node in nodes(spelled(x), tree))
    return any(node.is_same(tree.at(spelled(out))) for node in found)

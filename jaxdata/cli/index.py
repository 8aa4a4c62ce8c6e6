"""Scans shards once, and stores their index where all hosts find it.

The data is tars, TFRecords, ArrayRecords, parquet or Arrow files, a zip or a TFDS data set. Give
the same --split and --options as the job's jd.load. The index goes into a hidden folder beside the
shards, or to --out, which the job then names with index=. Shards in a bucket are read, but not kept
on the disk.

Examples:
  jaxdata index s3://bucket/imagenet --split=train
  jaxdata index --data='laion/*.tar' --options='{"fields": ["txt"]}' --out=laion-index
"""

import contextlib
import functools
import os
import time

from absl import flags

from jaxdata import cluster
from jaxdata.cli import common
from jaxdata.errors import DataError
from jaxdata.formats.indexing import Sharing
from jaxdata.formats.loading import load
from jaxdata.formats.paths import items
from jaxdata.io import urls

ARGUMENT = "data"
_CACHE_BYTES = 1 << 50  # A scan keeps no rows, so this only has to leave room for the index.


def define_flags(values: flags.FlagValues) -> None:
    common.define_data_flags(values)
    out = "The folder or URL for the index. By default, it is stored beside the shards."
    flags.DEFINE_string("out", None, out, flag_values=values)
    common.define_ray_flag(values)


def run(values: flags.FlagValues) -> None:
    data, options = common.required(values, "data"), common.load_options(values)
    if "index" in options:
        raise ValueError("--options names an index to read. Say where to write one with --out.")
    if values.out == "":
        raise ValueError("--out is empty. Give a folder or a URL, or leave the flag out.")
    data_dir = options.get("data_dir") or os.environ.get("TFDS_DATA_DIR")
    if any(map(urls.is_url, [data_dir] if data.startswith("tfds:") else items(data))):
        options.setdefault("cache_bytes", _CACHE_BYTES)
    on_ray = functools.partial(cluster.ordered_map, values.ray) if values.ray else None
    request, began = Sharing(values.out, on_ray), time.perf_counter()
    with contextlib.closing(request.uploads):  # A finished index is kept even if the load fails.
        source = load(data, values.split, index=request, **options)
    if not request.written:
        raise DataError(
            f"{urls.shown(data)} needs no index: only tars, TFRecords, ArrayRecords, zips and TFDS "
            "data sets have one. To fill this machine's cache, use `jaxdata prepare`."
        )
    print(f"Indexed in {time.perf_counter() - began:.1f} s: {source}")
    for location in request.written:
        print(f"The index is in {urls.shown(location)}")

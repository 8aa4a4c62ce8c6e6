"""Fills the cache ahead of a job: fetches and converts whatever the first jd.load would.

Give the job the same JAXDATA_CACHE, specs, splits and options. A spec that fails does not stop
the others.

Examples:
  jaxdata prepare --data=tfds:cifar10,tfds:mnist --split=train,test
  jaxdata prepare --data=dataset_purchase --options='{"first_label": 1}'
"""

import os
import re
import sys
import time

from absl import flags

from jaxdata.cli import common
from jaxdata.errors import DataError
from jaxdata.formats.loading import load
from jaxdata.io import disk


def define_flags(values: flags.FlagValues) -> None:
    common.define_data_flags(values)
    values["data"].help += " Put commas between several."
    values["split"].help = "The splits of each spec, with commas between them."


def run(values: flags.FlagValues) -> None:
    data, options = common.required(values, "data"), common.load_options(values)
    specs = [data] if os.path.exists(data) else _items("data", data)
    splits = _items("split", values.split) if values.split else [None]
    jobs = [(spec, split) for spec in specs for split in splits]
    failed = 0
    for spec, split in jobs:
        began = time.perf_counter()
        try:
            source = load(spec, split, **options)
        except (DataError, OSError, ImportError) as error:
            if len(jobs) == 1 or os.environ.get("JAXDATA_TRACEBACK"):
                raise
            print(f"jaxdata prepare: {error}", file=sys.stderr, flush=True)
            failed += 1
        else:
            print(f"Ready in {time.perf_counter() - began:.1f} s: {source}", flush=True)
    if failed:
        raise DataError(f"{failed} of {len(jobs)} could not be prepared.")
    print(f"The cache is in {disk.root()}")


def _items(flag: str, text: str) -> list[str]:
    # A comma in a URL's query belongs to the URL if more parameters follow.
    pieces = re.findall(r"\s*https?://[^,?]*\?(?:[^,]|,(?=[^:?]*[&=]))*|[^,]+", text)
    items = [item.strip() for item in pieces if item.strip()]
    if not items:
        raise ValueError(f"--{flag}={text!r} names nothing. See --help for examples.")
    return list(dict.fromkeys(items))

"""Says which kind of file a stream spends its decoding on, and measures what a pack would give."""

import collections
import io
from typing import Any

import numpy as np
from PIL import Image

from jaxdata.codecs.records import JPEG, PNG, TILED_JPEG, WEBP, EncodedImage
from jaxdata.data.columns import Dense
from jaxdata.data.encoded import Encoded
from jaxdata.data.source import columns_of, make_source, table_of
from jaxdata.host.program import HostProgram, graph_module
from jaxdata.host.steps import Decode
from jaxdata.plan.backend import NUMPY
from jaxdata.plan.draws import Draws
from jaxdata.plan.schedule import Plan
from jaxdata.writing.packing import in_tiles

_SAMPLED, _QUALITY = 8, 90
_KINDS = {JPEG: "JPEG", TILED_JPEG: "JPEG in tiles", PNG: "PNG", WEBP: "WebP"}


def on_decoding(host: HostProgram, plan: Plan, step: int) -> str | None:
    """Packs a few images of a step in memory, and times the pipeline's own crops of both forms."""
    rows = plan.rows_at(step, np.linspace(0, plan.batch_size - 1, _SAMPLED, dtype=int))
    host = host.for_rows(rows)
    decode = next((read for read in host.steps.reads if isinstance(read, Decode)), None)
    if decode is None:
        return None
    # A pack should keep a little over twice the result's side, and all pixels for a plain crop.
    side = max(500, 100 * round(0.0225 * max(max(r.spec.shape[:2]) for r in decode.results)))
    probes = np.array([_boxes(decode, n, 0, side, side) for n in range(len(host.sources))])
    max_side = None if (probes[..., 1] == probes[..., 2]).all(-1).any() else side

    command = f"jaxdata pack {f'--max_side={max_side} ' * bool(max_side)}--quality={_QUALITY}"
    if host.fetch_stage:  # A single row may take a large download, so only the index is read.
        columns = [x for source in host.sources for x in columns_of(source)[decode.field]]
        kinds = [x.records.kind[:4096] for x in columns if isinstance(x, Encoded)]
        usual = collections.Counter(np.concatenate([[], *kinds])).most_common(1)
        if not usual:
            return None
        return (
            f"Most of the images are {_KINDS[usual[0][0]]}. Give "
            f"the job more cores, or run `{command}`. `jaxdata bench` on a local copy of one shard "
            "measures what that would give."
        )

    def both_forms(column: Any, own: np.ndarray) -> np.ndarray:
        forms = np.empty(1, object)
        if isinstance(column, Encoded):
            forms[0] = column.read(own[0]), in_tiles(max_side, _QUALITY, column, own[0])
        return forms

    images, boxes = [], []
    for key, (place, row) in enumerate(zip(rows["_source"], rows["_index"], strict=True)):
        view = table_of(host.sources[place]).views[decode.field]
        forms = view.collect(np.array([row]), both_forms)[0] if row >= 0 else None
        for image in forms or ():
            images.append(image)
            _, _, height, width, _, orientation, *_ = image.record
            boxes.append(_boxes(decode, place, key, height, width, orientation))
    if not images:
        return None
    seconds = graph_module("executor").seconds_for_each(decode, _source_of(images), boxes)
    spent: dict[str, float] = collections.defaultdict(float)
    for image, taken in zip(images[::2], seconds[::2], strict=True):
        spent[_kind_of(image)] += taken
    now, packed = 1000 * seconds[::2].mean(), 1000 * seconds[1::2].mean()
    pixels = np.mean([image.record.height * image.record.width for image in images[::2]])
    return (
        f"Most of the decoding is of {max(spent, key=spent.__getitem__)}. In a sample of "
        f"{len(images) // 2} images of {pixels / 1e6:.2g} megapixels on average, decoding and "
        f"resizing took {now:.2f} ms for each, and {packed:.2f} ms after `{command}`, which is "
        f"{now / packed:.1f} times as fast. "
        f"{'Pack the data, or give' if now > 1.25 * packed else 'So give'} the job more cores."
    )


def _boxes(
    decode: Decode, place: int, key: int, height: int, width: int, orientation: int = 1
) -> np.ndarray:
    """Draws sample crops of one source's resizes for an upright size, as int32 `[crops, 9]`."""
    tables = []
    for result in decode.results:
        kernel, count = result.resizes[place].kernel, max(result.copies, 1)
        size = (width, height) if kernel.as_stored and orientation > 4 else (height, width)
        keys = np.array([(key, copy) for copy in range(count)], np.uint32)
        tables.append(kernel.table(Draws(NUMPY, keys), *np.full((count, 2), size, np.uint32).T))
    return np.concatenate(tables)


def _source_of(images: list[EncodedImage]) -> Any:
    index = np.array([image.record for image in images], np.int64)
    index[:, 1] = [len(image.stored) for image in images]
    index[:, 0] = np.cumsum(index[:, 1]) - index[:, 1]
    blob = np.frombuffer(b"".join(image.stored for image in images), np.uint8)
    column = Encoded("sample", "image", Dense.of("sample", index), Dense.of("sample", blob))
    return make_source("sample", {"image": column})


def _kind_of(image: EncodedImage) -> str:
    if image.record.kind != JPEG:
        return _KINDS[image.record.kind]
    is_progressive = "progressive" in Image.open(io.BytesIO(image.stored)).info
    return "progressive JPEG" if is_progressive else "baseline JPEG"

"""Scans the shards of a TFDS split. TFDS decodes every feature but the images that stay encoded."""

import dataclasses
import functools
import importlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxdata import lazy
from jaxdata.codecs.images import BadImageError
from jaxdata.errors import DataError
from jaxdata.formats import boxes
from jaxdata.formats.indexing.scanning import Reader, Shard
from jaxdata.formats.readers import record_files
from jaxdata.formats.readers.example_protos import features_of, values_of
from jaxdata.formats.readers.examples import Example
from jaxdata.formats.readers.record_files import Stored
from jaxdata.formats.tfds.features import Features, flattened
from jaxdata.parallel import batched

_CHUNK_ROWS = 256


@dataclasses.dataclass
class SplitReader(Reader):
    """Reads the chosen features. `lengths` is the number of examples in each shard."""

    features: Features
    file_format: str
    lengths: Sequence[int]

    def __post_init__(self) -> None:
        self.masks, self.optional = self.features.masks, self.features.optional
        self.boxes, self.knows_boxes = self.features.named_boxes, bool(self.features.boxes)

    @property
    def key(self) -> object:
        chosen = self.features
        fields = list(chosen.keys.items())
        return ["tfds", fields, self.optional, self.masks, chosen.description, *self.boxes]

    def notes(self) -> dict[str, Any]:
        return {"image_key": self.features.image_key, "label_key": self.features.label_key}

    def copied_bytes(self, shard: Shard) -> int:
        pixels = self.features.large_pixel_bytes * self.lengths[shard.number]
        if not self.features.encoded:
            return pixels
        is_parquet = self.file_format == "parquet"
        return pixels + (shard.file.size if is_parquet else record_files.copied_bytes(shard.file))

    @property
    def why_copied(self) -> str:
        if self.features.large_pixel_bytes:
            return "declares one size for its images, which are kept as pixels"
        return "is stored as parquet" if self.file_format == "parquet" else "is compressed"

    def examples(self, shard: Shard) -> Iterator[Example]:
        tf, count, keys = lazy.tensorflow(), 0, self.features.keys
        try:
            for some in batched(self._records(shard), _CHUNK_ROWS):
                count += len(some)
                for record, found in zip(some, self._decoded([x.data for x in some]), strict=True):
                    found |= self._images(record)
                    image = found.get(self.features.image_key or "")
                    found |= {x: boxes.upright(found[x], image) for x in self.features.boxes}
                    yield {field: found[key] for field, key in keys.items()}
        except (tf.errors.OpError, BadImageError) as error:
            raise _damaged(shard, getattr(error, "message", None) or error.args[0]) from None
        if count != self.lengths[shard.number]:
            raise _damaged(shard, f"it has {count} records, not {self.lengths[shard.number]}")

    def _records(self, shard: Shard) -> Iterator[Stored]:
        if self.file_format == "parquet":
            yield from _parquet_records(shard)
            return
        for record in record_files.records(shard, shard.file):
            if isinstance(record, BadImageError):
                raise record
            yield record

    def _images(self, record: Stored) -> dict[str, Any]:
        features, found = features_of(record) if self.features.encoded else {}, {}
        for key in self.features.encoded:
            values = values_of(features.get(key))
            if not isinstance(values, list) or len(values) != 1:
                raise BadImageError(f"{record.name} has no image in {key!r}")
            found[key] = record.image(f"{record.name}: {key!r}", values[0])
        return found

    def _decoded(self, records: list[bytes]) -> list[dict[str, Any]]:
        """The values of the other features in each record."""
        chosen = self.features
        if not (keys := chosen.decoded):
            return [{} for _ in records]
        # TFDS reads TFRecords with TensorFlow and the rest with NumPy, whose JPEG pixels differ.
        if self.file_format != "tfrecord":
            rows = [dict(flattened(self._partial.deserialize_example_np(x))) for x in records]
        elif any(map(chosen.varies, keys)):
            rows = [dict(flattened(x)) for x in self._dataset(records).as_numpy_iterator()]
        else:
            (batch,) = self._dataset(records).batch(len(records)).as_numpy_iterator()
            columns = dict(flattened(batch))
            rows = [{key: columns[key][row] for key in keys} for row in range(len(records))]
        texts = [key for key in keys if chosen.is_text(key)]
        return [row | {key: _as_text(row[key]) for key in texts} for row in rows]

    @functools.cached_property
    def _partial(self) -> Any:
        """The data set's features, cut down to those that TFDS is to decode."""
        tfds, whole = importlib.import_module("tensorflow_datasets"), self.features.connector
        wanted = _pruned(whole.get_tensor_info(), self.features.decoded)
        return tfds.decode.PartialDecoding(wanted).extract_features(whole)

    @functools.cached_property
    def _dataset(self) -> Any:
        """A function from records to the dataset of their features, which is traced only once."""
        tf, decode = lazy.tensorflow(), self._partial.deserialize_example

        @tf.function(input_signature=[tf.TensorSpec([None], tf.string)], autograph=False)
        def dataset(records: Any) -> Any:
            return tf.data.Dataset.from_tensor_slices(records).map(decode, tf.data.AUTOTUNE)

        return lambda records: dataset(tf.constant(records))


def _parquet_records(shard: Shard) -> Iterator[Stored]:
    parquet = importlib.import_module("pyarrow.parquet")  # TFDS requires pyarrow.
    with shard.file.open() as file:
        try:
            batches = parquet.ParquetFile(file).iter_batches(_CHUNK_ROWS)
            rows = (data for batch in batches for data in batch.column(0).to_pylist())
            yield from (Stored(f"{shard}, record {n}", x, None) for n, x in enumerate(rows))
        except DataError:
            raise
        except (ValueError, OSError) as error:
            raise BadImageError(str(error)) from None


def _damaged(shard: Shard, cause: str) -> DataError:
    cause = cause.removeprefix(f"{shard} is cut off or damaged (").partition("), so the")[0]
    return DataError(f"{shard} is cut off or damaged ({cause}). Restore it, or prepare it again.")


def _as_text(value: Any) -> Any:
    """Turns bytes, or nested lists of them, into text. Bytes that are not UTF-8 are kept."""
    if isinstance(value, bytes | str):
        return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
    return [_as_text(item) for item in value]


def _pruned(tree: Mapping[str, Any], keys: Sequence[str], prefix: str = "") -> dict[str, Any]:
    """Nests `keys`, whose parts are joined by slashes, in the way that `tree` is nested."""
    kept: dict[str, Any] = {}
    for key, value in tree.items():
        if prefix + key in keys:
            kept[key] = True
        elif isinstance(value, Mapping) and (inner := _pruned(value, keys, f"{prefix}{key}/")):
            kept[key] = inner
    return kept

"""The one builder that checks encoded images and notes where they lie, so that none is copied.

Its result is an index: a store with everything but the images' bytes. A format supplies a `Reader`,
which walks one shard. `index_of` finds the index of some shards or has them scanned, and
`Index.source` opens it. `KeyedReader.format` does all that for a format whose rows have keys.
`formats/files.py` builds the same kind of index for loose image files.
"""

from jaxdata.formats.indexing.finding import KeyedReader, Sharing, index_of
from jaxdata.formats.indexing.opening import Index, PlacedBytes
from jaxdata.formats.indexing.scanning import Example, ImageFile, Reader, evened, pixels_file

__all__ = [
    "Example", "ImageFile", "Index", "KeyedReader", "PlacedBytes", "Reader", "Sharing", "evened",
    "index_of", "pixels_file",
]  # fmt: skip

"""Loads files of named arrays, in the same way for npz, safetensors, HDF5, MATLAB and pickles."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from jaxdata.data.columns import FieldSpec
from jaxdata.data.source import Source, noted
from jaxdata.errors import DataError
from jaxdata.formats import shards
from jaxdata.formats.arrays import samples
from jaxdata.formats.arrays.conversion import Layout
from jaxdata.formats.arrays.named import NamedArrays
from jaxdata.formats.arrays.parts import Part, Request, joined
from jaxdata.formats.discovery import sniff
from jaxdata.formats.meaning import Numbering
from jaxdata.formats.protocol import USUAL
from jaxdata.io import data_files


@dataclasses.dataclass(frozen=True)
class Keyed:
    """A format whose files hold arrays by name.

    Attributes:
      opened: Opens one file.
      parse: Reads a file that is one sample, if the format is used that way.
      inside: Lists the files in a folder.
    """

    opened: Callable[[Path], AbstractContextManager[NamedArrays]]
    parse: samples.Parse | None = None
    inside: Callable[[Path], list[Path]] = lambda folder: []

    def load(
        self,
        paths: Sequence[Path],
        split: str | None,
        *,
        image_key: str | None = USUAL,
        label_key: str | None = USUAL,
        fields: Sequence[str] | None = None,
        masks: Sequence[str] | None = None,
        layout: Layout | None = None,
        numbering: Numbering,
        bits: int | None = None,
        background: Any = USUAL,
        sample_per_file: bool | None = None,
    ) -> Source:
        """The format's `load` function."""
        request = Request(**{k: x for k, x in locals().items() if k not in ("self", "paths")})
        if self.parse and samples.are_samples(paths, self.specs, request):
            split, files = samples.chosen(paths, request)
            stacked = samples.Stacked(samples.Files.at(sniff.title(paths), files), self.parse)
            part = stacked.part(dataclasses.replace(request, split=None))
            return noted(joined([part], request), split=split)
        if sample_per_file:
            raise DataError(f"{paths[0]}: sample_per_file=True is for npy, npz and safetensors.")
        return self.of_parts(paths, request)

    def of_parts(self, paths: Sequence[Path], request: Request) -> Source:
        """Joins files that each hold many rows. Their names or their keys may show the split."""
        split, files = shards.of_split(paths, request.split, self.inside, holds_splits=True)

        def read(path: Path) -> Part:
            with self.opened(path) as arrays:
                is_settled = split is not None and not arrays.has_splits()
                part = arrays.part(
                    dataclasses.replace(request, split=None) if is_settled else request
                )
            part.notes["split"] = part.notes["split"] or split
            return part

        return joined(data_files.each(read, files), request)

    def specs(self, path: Path) -> samples.Specs:
        """Describes the arrays of a file without reading them."""
        with self.opened(path) as arrays:
            return {key: FieldSpec(*arrays.describe(key)) for key in arrays.names}

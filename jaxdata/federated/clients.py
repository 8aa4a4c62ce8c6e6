"""`Clients`, which presents one source as a consecutive range of rows for each client."""

import itertools
import os
import types
from collections.abc import Iterator, Mapping

from jaxdata.data.source import Source, name_of
from jaxdata.errors import DataError
from jaxdata.formats.arrays import hdf5
from jaxdata.formats.discovery.paths import nodes
from jaxdata.io import remote
from jaxdata.splits.rows import random_state


class Clients(Mapping[str, Source]):
    """A read-only mapping from each client's id to its source. `load_clients` makes one."""

    def __init__(self, union: Source, sizes: Mapping[str, int]) -> None:
        self._union, self._sizes = union, dict(sizes)
        self._ends = dict(zip(sizes, itertools.accumulate(sizes.values()), strict=True))

    @property
    def union(self) -> Source:
        """One source with the rows of all clients, in the order of their ids."""
        return self._union

    @property
    def sizes(self) -> Mapping[str, int]:
        """A read-only mapping from each client's id to its number of rows."""
        return types.MappingProxyType(self._sizes)

    def shuffled_ids(self, *, seed: int) -> list[str]:
        """Puts the clients' ids in one fixed random order.

        Args:
          seed: The integer that decides the result, which is the same in every release.

        Returns:
          A list that has every id once.
        """
        ids = list(self)
        return [ids[place] for place in random_state("clients", seed).permutation(len(ids))]

    def __getitem__(self, client: str) -> Source:
        if client not in self._sizes:
            raise KeyError(
                f"{name_of(self._union)} has no client {client!r}. Its ids are strings such as "
                f"{list(itertools.islice(self, 3))}."
            )
        end = self._ends[client]
        return self._union.subset(slice(end - self._sizes[client], end))

    def __iter__(self) -> Iterator[str]:
        return iter(self._sizes)

    def __len__(self) -> int:
        return len(self._sizes)

    def __repr__(self) -> str:
        return f"Clients({len(self)} of {self._union})"


def load_clients(path: str | os.PathLike[str]) -> Clients:
    """Loads the clients of an HDF5 file in TensorFlow Federated's layout, such as fed_cifar100.

    The file is converted once, into the cache. Training and test clients are in separate files, and
    the same id in both names two different clients.

    Args:
      path: One file with the arrays `/examples/<client id>/<field>`.

    Returns:
      A mapping from client id to source. The ids are sorted as strings, as TFF sorts them.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"load_clients needs the path of one HDF5 file, found {path!r}.")
    with remote.downloading() as tree:
        if len(paths := nodes(path, tree)) != 1:
            raise DataError(
                f"{path} names {len(paths)} files: {[file.name for file in paths[:4]]}. Each has "
                "clients of its own, so load one at a time."
            )
        return Clients(*hdf5.load_clients(paths[0]))

"""LitData and WebDataset, with the crop and flip that their examples use."""

import io
import itertools
import sys
import tarfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torchvision
from torchvision.transforms import v2

_CROP = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])


def _example(data: bytes, label: Any) -> tuple[Any, int]:
    """Tensors are torchvision's quickest way. The images stay uint8, as ours do."""
    encoded = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    return _CROP(torchvision.io.decode_image(encoded, mode="RGB")), int(label)


def web_dataset(urls: str, workers: int, batch_size: int) -> Iterable[Any]:
    import webdataset

    samples = webdataset.WebDataset(urls, shardshuffle=100).shuffle(1000)
    examples = samples.map(lambda sample: _example(sample["jpg"], sample["cls"]))
    loader = torch.utils.data.DataLoader(examples, batch_size, num_workers=workers)
    return itertools.chain.from_iterable(itertools.repeat(loader))


def lit_data(url: str, server: dict, cache: str, workers: int, batch_size: int) -> Iterable[Any]:
    import litdata
    from litdata.streaming import downloader

    # LitData has no public setting for a server without TLS.
    vars(downloader)["_OBSTORE_CLIENT_OPTIONS"]["allow_http"] = True
    examples = litdata.StreamingDataset(
        url,
        cache_dir=cache,
        shuffle=True,
        transform=lambda sample: _example(*sample),
        storage_options={
            "endpoint_url": server["endpoint_url"],
            "aws_access_key_id": server["key"],
            "aws_secret_access_key": server["secret"],
        },
    )
    loader = litdata.StreamingDataLoader(examples, batch_size=batch_size, num_workers=workers)
    return itertools.chain.from_iterable(itertools.repeat(loader))


def convert_for_litdata(tars: str, out: str) -> None:
    """Writes the JPEGs of WebDataset shards, unchanged, into LitData's chunks of 64 MB."""
    from litdata.streaming import Cache

    Path(out).mkdir()
    chunks, rows = Cache(out, chunk_bytes="64MB"), itertools.count()
    for path in sorted(Path(tars).glob("*.tar")):
        with tarfile.open(path) as shard:
            contents = ((shard.extractfile(member) or io.BytesIO()).read() for member in shard)
            for label, data in zip(contents, contents, strict=True):
                chunks[next(rows)] = (data, int(label))
    chunks.done()
    chunks.merge()


if __name__ == "__main__":
    convert_for_litdata(*sys.argv[1:])

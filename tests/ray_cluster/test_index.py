"""`jaxdata index --ray`, compared with the same command on one machine."""

import pytest
from image_support import encode, picture
from shard_support import JPEGS, write_samples

from jaxdata.cli.main import main
from jaxdata.store import manifest


def contents(folder):
    found = manifest.read(folder / manifest.MANIFEST)
    arrays = found.arrays.items()
    return found.meta, [(k, e.dtype, e.shape, (folder / e.file).read_bytes()) for k, e in arrays]


def test_a_cluster_writes_the_same_bytes(tmp_path, monkeypatch, ray_address):
    monkeypatch.chdir(tmp_path)
    files = [*JPEGS, JPEGS[0][:-200], encode(picture(9, 9), "WEBP")]
    for n, name in enumerate(["0.tar", "1.tar.gz", "2.tar"]):
        write_samples(tmp_path / name, files[n:], txt=[b"a" * k for k in range(8)])
    flags = ["index", "*.tar*", '--options={"fields": ["txt"], "skip_damaged": true}']
    main([*flags, "--out=here"])
    monkeypatch.delattr("jaxdata.formats.indexing.scanning.rows_of")
    main([*flags, "--out=there", f"--ray={ray_address}"])
    assert contents(tmp_path / "there") == contents(tmp_path / "here")
    with pytest.raises(SystemExit, match="0.tar: 6.jpg is cut off"):
        main(["index", "*.tar*", f"--ray={ray_address}"])

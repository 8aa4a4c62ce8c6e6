"""HDF5's virtual datasets load as their parts, and never as fill values."""

import itertools
import os
import pickle

import h5py
import numpy as np
import pytest
from servers import no_pauses, web
from support import arrays, assert_same

import jaxdata as jd

__all__ = ["no_pauses", "web"]

DATA = arrays(7, (6, 5, 3))
IMAGE = DATA["image"]


def write(folder, cuts=(0, 3, 7), home="", **options):
    """Writes parts and the file that joins them. `home` is the folder that it says they are in."""
    (folder / "parts").mkdir(parents=True)
    layouts = {key: h5py.VirtualLayout(x.shape, x.dtype) for key, x in DATA.items()}
    for start, stop in itertools.pairwise(cuts):
        with h5py.File(folder / (name := f"parts/{start}.h5"), "w") as part:
            for key, values in DATA.items():
                stored = part.create_dataset(key, data=values[start:stop], **options)
                layouts[key][start:stop] = h5py.VirtualSource(home + name, key, stored.shape)
    with h5py.File(folder / "all.h5", "w") as file:
        for key, layout in layouts.items():
            file.create_virtual_dataset(key, layout)
    return folder / "all.h5"


@pytest.mark.parametrize("home", ["", "/another/machine/", "../old name/"])
@pytest.mark.parametrize("compression", [None, "gzip"])
def test_parts_are_found_beside_the_file_and_mapped(tmp_path, cache_dir, home, compression):
    source = jd.load(write(tmp_path, home=home, compression=compression))
    assert_same(source[:], DATA)
    assert_same(pickle.loads(pickle.dumps(source))[:], DATA)
    assert bool(os.listdir(cache_dir)) == bool(compression)


def joining(path, placed):
    """Writes virtual images, each `(place, key, taken)` of which lies in the same file."""
    with h5py.File(path, "w") as file:
        file.update(stock=IMAGE, one=IMAGE[0], wide=IMAGE.astype(int), label=DATA["label"] + 1)
        file["name"] = list("abcdefg")
        layout = h5py.VirtualLayout(IMAGE.shape, np.uint8)
        for place, key, taken in placed:
            layout[place] = h5py.VirtualSource(".", key, file[key].shape)[taken]
        file.create_virtual_dataset("image", layout)
    return path


def test_parts_may_be_slices_or_single_rows_beside_plain_datasets(tmp_path):
    placed = [(np.s_[4:], "stock", np.s_[1:4]), (3, "one", ...), (np.s_[:3], "stock", np.s_[4:])]
    path = joining(tmp_path / "a.h5", placed)
    source = jd.load(path, first_label=1, fields=["name"])
    with h5py.File(path) as file:
        assert_same(source.select(*DATA)[:], DATA | {"image": file["image"][:]})
    assert source["name"].tolist() == list("abcdefg")


@pytest.mark.parametrize(
    "placed",
    [
        [(np.s_[:3], "stock", np.s_[:3]), (np.s_[4:], "stock", np.s_[4:])],
        [(np.s_[:6], "stock", np.s_[:6])],
        [(np.s_[:], "stock", ...), (3, "one", ...)],
        [(np.s_[::2], "stock", np.s_[:4]), (np.s_[1::2], "stock", np.s_[4:])],
        [(np.s_[:, :3], "stock", np.s_[:, :3])],
        [(np.s_[:], "wide", ...)],
    ],
    ids=["gap", "end", "overlap", "strided", "half rows", "other type"],
)
def test_parts_that_do_not_fill_whole_rows_are_refused(tmp_path, placed):
    with pytest.raises(jd.DataError, match="image is virtual, and its parts do not fill it"):
        jd.load(joining(tmp_path / "a.h5", placed))


def test_a_missing_or_short_part_is_an_error(tmp_path):
    path = write(tmp_path)
    with h5py.File(tmp_path / "parts/3.h5", "w") as part:
        part.update({key: values[3:6] for key, values in DATA.items()})
    with pytest.raises(jd.DataError, match="do not fill it"):
        jd.load(path)
    h5py.File(tmp_path / "parts/3.h5", "w").close()
    with pytest.raises(jd.DataError, match="3.h5: /image is missing"):
        jd.load(path)
    (tmp_path / "parts/3.h5").unlink()
    with pytest.raises(FileNotFoundError, match="its part 'parts/3.h5' is not in"):
        jd.load(path)


def test_nothing_outside_the_files_folder_is_read(tmp_path):
    path = write(tmp_path / "private", home=f"{tmp_path}/private/")
    (tmp_path / "shared").mkdir()
    with pytest.raises(FileNotFoundError, match="is not in .*shared"):
        jd.load(path.rename(tmp_path / "shared/all.h5"))
    with h5py.File(path := tmp_path / "shared/link.h5", "w") as file:
        file["group"] = h5py.ExternalLink(tmp_path / "private/parts/0.h5", "/")
    with pytest.raises(jd.DataError, match="link.h5: /group/image is"):
        jd.load(path, image_key="group/image", label_key=None)


def test_the_parts_of_a_remote_file_are_fetched_with_it(tmp_path, web):
    write(tmp_path)
    web.files |= {f"/{x.relative_to(tmp_path)}": x.read_bytes() for x in tmp_path.rglob("*.h5")}
    assert_same(jd.load(f"{web.url}/all.h5")[:], DATA)

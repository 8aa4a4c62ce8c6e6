import numpy as np
import pytest
import support

import jaxdata as jd
from jaxdata.federated import load_clients

h5py = pytest.importorskip("h5py")
GOOD = support.arrays(3)


def write(path, clients, **options):
    with h5py.File(path, "w", track_order=True) as file:
        examples = file.create_group("examples", track_order=True)
        for client, fields in clients.items():
            group = examples.create_group(client)
            for name, values in fields.items():
                group.create_dataset(name, data=values, **options)
    return path


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
def test_clients_hold_what_the_file_holds(tmp_path, options):
    sizes = {"2": 5, "10": 1, "0": 0, "1": 7}
    data = {client: support.arrays(size, seed=size) for client, size in sizes.items()}
    stored = {k: v | {"label": v["label"].astype(np.int64)[:, None]} for k, v in data.items()}
    clients = load_clients(write(tmp_path / "train.h5", stored | {"bare": {}}, **options))
    assert list(clients) == ["0", "1", "10", "2", "bare"]
    assert clients.sizes == sizes | {"bare": 0} == {k: len(v) for k, v in clients.items()}
    for client, fields in data.items():
        support.assert_same(clients[client][:], fields)
    union = {name: np.concatenate([data[k][name] for k in sorted(data)]) for name in GOOD}
    support.assert_same(clients.union[:], union)
    assert "3" not in clients
    with pytest.raises(KeyError, match="no client 1. Its ids are strings"):
        clients[1]


def test_equal_ids_in_two_files_are_different_clients(tmp_path):
    data = [support.arrays(4, seed=seed) for seed in (0, 1)]
    files = [write(tmp_path / f"{n}.h5", {"0": fields}) for n, fields in enumerate(data)]
    for file, fields in zip(files, data, strict=True):
        support.assert_same(load_clients(file)["0"][:], fields)
    with pytest.raises(jd.DataError, match="names 2 files"):
        load_clients(tmp_path / "*.h5")
    with pytest.raises(jd.DataError, match=r"is a folder.*\['0.h5', '1.h5'\]"):
        load_clients(tmp_path)


def test_a_file_is_converted_once_and_again_when_it_changes(tmp_path, monkeypatch):
    path = write(tmp_path / "train.h5", {"a": GOOD})
    old = load_clients(path)
    with monkeypatch.context() as patch:
        patch.setattr(h5py, "File", None)
        support.assert_same(load_clients(path)["a"][:], GOOD)
    other = support.arrays(3, seed=1)
    support.assert_same(load_clients(write(path, {"a": other}))["a"][:], other)
    support.assert_same(old["a"][:], GOOD)


def test_the_seeded_client_order_never_changes(tmp_path):
    clients = load_clients(write(tmp_path / "train.h5", dict.fromkeys("abcdefgh", GOOD)))
    assert ["".join(clients.shuffled_ids(seed=seed)) for seed in (0, 1)] == ["dfacebhg", "dfecabgh"]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (GOOD | {"label": [1, 2]}, r"'label': \(2,\)"),
        (GOOD | {"label": 1}, r"'label': \(\)"),
        (GOOD | {"label": [1, 2, 2**32 + 5]}, "holds 4294967301 in row 2"),
        (GOOD | {"image": GOOD["image"] / 255}, "Pixels must be uint8"),
        (GOOD | {"image": GOOD["image"][:, :7]}, r"uint8 \[7, 8, 3\]"),
        (GOOD | {"text": [b"a", b"b", b"c"]}, r"has the fields \['image', 'label', 'text'\]"),
        ({"image": GOOD["image"]}, r"has the fields \['image'\]"),
    ],
)
def test_a_bad_client_is_named(tmp_path, second, message):
    with pytest.raises(jd.DataError, match=f"train.h5, client 'b'.*{message}"):
        load_clients(write(tmp_path / "train.h5", {"a": GOOD, "b": second}))


def test_a_bad_file_is_named(tmp_path):
    path = tmp_path / "train.h5"

    def refused(message):
        with pytest.raises(jd.DataError, match=f"train.h5.*{message}"):
            load_clients(path)

    refused("does not exist")
    path.write_bytes(b"BZh91AY&SY")
    refused("not an HDF5 file")
    path.write_bytes(write(path, {"a": GOOD}).read_bytes()[:-100])
    refused("cut off or damaged")
    write(path, {"a": {}})
    refused("is empty")
    with h5py.File(path, "w") as file:
        file["train_img"] = GOOD["image"]
    refused(r"no group 'examples'; it has \['train_img'\]")
    with h5py.File(path, "w") as file:
        file["examples/image"] = GOOD["image"]
    refused("/examples/image is a Dataset, not a Group")
    with h5py.File(path, "w") as file:
        file.create_dataset("examples/a/image", (2**40, 32, 32, 3), np.uint8, chunks=(1, 32, 32, 3))
    refused("unpacks to")


@pytest.mark.parametrize("kind", ["link", "raw", "virtual"])
def test_other_files_are_never_read(tmp_path, kind):
    other, path = str(write(tmp_path / "other.h5", {"a": GOOD})), tmp_path / "train.h5"
    with h5py.File(path, "w") as file:
        group = file.create_group("examples/a")
        if kind == "link":
            group["label"] = h5py.ExternalLink(other, "examples/a/label")
        elif kind == "raw":
            group.create_dataset("label", (3,), np.uint8, external=[(other, 0, 3)])
        else:
            layout = h5py.VirtualLayout((3,), np.int32)
            layout[:] = h5py.VirtualSource(other, "examples/a/label", (3,))
            group.create_virtual_dataset("label", layout)
    with pytest.raises(jd.DataError, match="/examples/a/label is a link"):
        load_clients(path)


def test_labels_that_are_names_are_numbered_as_in_training(tmp_path):
    def rows(*names):
        return {"image": GOOD["image"][: len(names)], "label": np.array(names, "S")}

    train = write(tmp_path / "a_train.h5", {"0": rows("vole"), "1": rows("heron", "otter")})
    test = write(tmp_path / "a_test.h5", {"0": rows("vole", "otter")})
    for path, expected in ((train, [2, 0, 1]), (test, [2, 1])):
        union = load_clients(path).union
        assert union["label"].tolist() == expected
        assert union.class_names == ("heron", "otter", "vole")

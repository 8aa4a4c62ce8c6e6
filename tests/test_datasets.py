import platform

import fsspec
import jax
import numpy as np
import pytest
from support import arrays, python
from tfds_support import build_tfds, examples

import jaxdata as jd

tf = pytest.importorskip("tensorflow")
pytestmark = pytest.mark.usefixtures("offline_tfds")
datasets = jd.datasets
DATA = arrays(23, (32, 32, 3))


@pytest.fixture(scope="module")
def cifar_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tfds")
    return folder, build_tfds(
        folder, "cifar10", {"train": examples(DATA), "test": examples(DATA)[:9]}, (32, 32, 3)
    )


@pytest.fixture
def order(cifar_dir, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(cifar_dir[0]))
    return cifar_dir[1]


@pytest.fixture
def extra(tmp_path):
    np.savez(tmp_path / "extra.npz", image=DATA["image"], label=np.arange(23), score=np.ones(23))
    return tmp_path / "extra.npz"


def is_augmented(image, original):
    padded = np.pad(original, [(4, 4), (4, 4), (0, 0)])
    crops = [padded[y : y + 32, x : x + 32] for y in range(9) for x in range(9)]
    return any(
        np.allclose(image, crop[:, ::way] / 255, atol=1e-6) for crop in crops for way in (1, -1)
    )


def test_training_batches_have_the_exact_fields_and_pixels(extra):
    dataset = datasets.load_extra([2, 3], extra)
    assert dataset.element_spec == {
        "image": tf.TensorSpec((2, 3, 32, 32, 3), tf.float32),
        "label": tf.TensorSpec((2, 3), tf.int32),
    }
    rows = list(dataset.take(8).unbatch().unbatch().as_numpy_iterator())
    labels = [row["label"] for row in rows[:23]]
    assert sorted(labels) == list(range(23)) != labels
    assert all(is_augmented(row["image"], DATA["image"][row["label"]]) for row in rows)


def test_hosts_share_real_examples_and_not_generated_ones(order, extra, monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    real, generated = [], []
    for host in (0, 1):
        monkeypatch.setattr(jax, "process_index", lambda host=host: host)
        real.append(next(datasets.load_cifar10([16], repeat=2).as_numpy_iterator()))
        generated.append(next(datasets.load_extra([16], extra).as_numpy_iterator()))
    assert (real[0]["label"] == real[1]["label"]).all() and (
        real[0]["image"] != real[1]["image"]
    ).any()
    assert (real[0]["label"][::2] == real[0]["label"][1::2]).all()
    assert (generated[0]["label"] != generated[1]["label"]).any()


def test_evaluation_is_one_ordered_pass(order):
    (batch,) = datasets.load_cifar10([2, 4], "test", is_training=False).as_numpy_iterator()
    np.testing.assert_allclose(
        batch["image"].reshape(8, 32, 32, 3), DATA["image"][order["test"][:8]] / 255, atol=1e-6
    )


@pytest.mark.parametrize(
    "sizes, shapes", [([10], [(10,), (10,), (3,)]), ([4, 4], [(4, 4), (1, 4), (1, 3)])]
)
def test_the_remainder_can_be_kept(extra, sizes, shapes):
    labels = [
        b["label"] for b in datasets.load_extra(sizes, extra, False, False).as_numpy_iterator()
    ]
    assert [label.shape for label in labels] == shapes
    assert np.concatenate(labels, axis=None).tolist() == list(range(23))


def test_the_published_file_is_downloaded_once(extra, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(
        datasets._DOWNLOADS, "cifar10_ddpm.npz", "memory://published/cifar10_ddpm.npz"
    )
    memory = fsspec.filesystem("memory")
    memory.pipe("published/cifar10_ddpm.npz", extra.read_bytes())
    datasets.load_extra([23], "cifar10_ddpm.npz", False)
    memory.rm("published/cifar10_ddpm.npz")
    (batch,) = datasets.load_extra([23], "cifar10_ddpm.npz", False)
    assert batch["label"].numpy().tolist() == list(range(23))


def test_mistakes_are_value_errors(tmp_path):
    np.savez(tmp_path / "large.npz", **arrays(2, (64, 64, 3)))
    for call, message in [
        (lambda: datasets.load_cifar10([8], "validation"), "subset must be"),
        (lambda: datasets.load_cifar10([4, 6], repeat=4), "multiple of repeat=4"),
        (lambda: datasets.load_extra([8], "other.npz"), "other.npz does not exist"),
        (lambda: datasets.load_extra([8], tmp_path / "large.npz"), "not 32x32x3"),
        (lambda: datasets.cifar10_normalize(DATA["image"]), "found uint8"),
        (lambda: datasets.cifar10_normalize(np.zeros((4, 4, 1))), "3 colour channels"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_dummy_data():
    (batch,) = datasets.load_dummy_data(
        [2, 3], is_training=False, subset="test"
    ).as_numpy_iterator()
    assert batch["image"].shape == (2, 3, 32, 32, 3) and not batch["image"].any()
    assert datasets.load_dummy_data([2]).cardinality() == tf.data.INFINITE_CARDINALITY


def test_the_per_example_function():
    example = {"image": DATA["image"][0], "label": np.int64(3), "id": "x"}
    train, test = (datasets.cifar10_preprocess(mode)(example) for mode in ("train", "test"))
    assert train.keys() == {"image", "label"} and train["label"].dtype == tf.int32
    assert is_augmented(train["image"].numpy(), example["image"])
    np.testing.assert_allclose(test["image"], example["image"] / 255, atol=1e-6)


def test_normalizers():
    x = np.random.default_rng(0).random((2, 3, 4, 4, 3), np.float32)
    for function, expected in [
        (datasets.cifar10_normalize, (x - [0.4914, 0.4822, 0.4465]) / [0.2471, 0.2435, 0.2616]),
        (datasets.cifar100_normalize, (x - [0.5071, 0.4865, 0.4409]) / [0.2673, 0.2564, 0.2762]),
        (
            datasets.mnist_normalize,
            np.pad(2 * x - 1, [(0, 0), (0, 0), (2, 2), (2, 2), (0, 0)], constant_values=-1),
        ),
    ]:
        np.testing.assert_allclose(jax.jit(function)(x), expected, atol=1e-6)


@pytest.mark.programs
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It is about glibc's malloc.")
def test_batches_of_floats_use_the_same_memory_again(extra):
    program = f"""
import itertools, resource, numpy as np, jaxdata as jd
batches = jd.datasets.load_extra([8, 128], {str(extra)!r}).as_numpy_iterator()
faults = [resource.getrusage(0).ru_minflt for _ in itertools.islice(batches, 300)]
print(np.median(np.diff(faults[::20])) / 20)
"""
    assert float(python("-c", program).stdout) < 100  # A single new batch has 3,072 pages.

"""The calls that errors suggest work with the user's own variables, and show no secret."""

import io
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from folder_support import put
from servers import no_pauses, web

import jaxdata as jd

__all__ = ["no_pauses", "web"]
SIGNED = "?X-Amz-Signature=dummy-secret"


def first_call(spec, **given):
    with pytest.raises(jd.DataError) as error:
        jd.load(spec, **given)
    assert "dummy-secret" not in str(error.value)
    call = next(line.strip() for line in str(error.value).splitlines() if "jd.load(" in line)
    return call, eval(call, {"jd": jd, "spec": spec, **given})


def test_a_signed_url_keeps_its_signature_in_a_variable(tmp_path, web):
    put(tmp_path / "d", {"cat/c.png": 0, "dog/d.png": 1, "z.png": 5})
    shutil.make_archive(tmp_path / "d", "zip", tmp_path / "d")
    web.files["/d.zip"] = (tmp_path / "d.zip").read_bytes()
    call, source = first_call(f"{web.url}/d.zip{SIGNED}")
    assert call.startswith("jd.load(spec, ") and source["label"].tolist() == [0, 1]


def test_signed_urls_in_a_list_are_not_shown(tmp_path, web):
    for n in (0, 2):
        np.save(tmp_path / f"part-{n}.npy", np.zeros((1, 4, 4, 3), np.uint8))
        np.save(file := io.BytesIO(), [n])
        web.files[f"/{n}.npy"] = file.getvalue()
    (tmp_path / "part-1.npy").touch()
    labels = [f"{web.url}/{n}.npy{SIGNED}" for n in (0, 2)]
    assert first_call(tmp_path / "*.npy", labels=labels)[1]["label"].tolist() == [0, 2]


def test_an_array_of_any_library_stays_a_variable(tmp_path):
    put(tmp_path, {f"{n}.png": n for n in (1, 2, 10)})
    assert first_call(tmp_path, labels=jnp.array([4, 5, 6]))[1]["label"].tolist() == [4, 5, 6]


def test_a_split_in_the_names_of_samples_is_kept(tmp_path):
    for n, name in enumerate(["train_0", "train_1", "test_0", "test_1"]):
        np.save(tmp_path / name, np.full((4, 4, 3), n, np.uint8))
    (tmp_path / "x.heic").write_bytes(b"x")
    assert first_call(tmp_path, split="test")[1]["image"][:, 0, 0, 0].tolist() == [2, 3]

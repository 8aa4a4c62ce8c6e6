"""Features that only some releases of a requirement have. `make floors` runs this on the oldest."""

import numpy as np
import pytest
from image_support import encode, picture, pillow
from support import needs_tensorflow

import jaxdata as jd


@needs_tensorflow
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF"])
def test_images_stream_as_pillow_decodes_them(tmp_path, kind):
    files = [encode(picture(32, 48, seed), kind) for seed in range(2)]
    (tmp_path / "cat").mkdir()
    (tmp_path / "dog").mkdir()
    for name, data in zip(("cat", "dog"), files, strict=True):
        (tmp_path / name / f"0.{kind.lower()}").write_bytes(data)
    host = [jd.ops.resize((32, 48))]
    pipeline = jd.Pipeline(jd.load(tmp_path), batch_size=2, shuffle=False, epochs=1, host=host)
    (batch,) = pipeline.as_numpy()
    np.testing.assert_array_equal(batch["image"], [pillow(data) for data in files])

import numpy as np
import pytest
from scipy import stats
from support import arrays, assert_same, needs_tensorflow, source

import jaxdata as jd
from jaxdata import ops


def applied(images, *chain):
    pipeline = jd.Pipeline(
        jd.from_arrays(image=images), batch_size=len(images), shuffle=False, device=chain
    )
    return np.asarray(pipeline.on_device(pipeline.batch_at(0))["image"])


def padded(images, pad, mode="constant"):
    return np.pad(images, [(0, 0), (pad, pad), (pad, pad), (0, 0)], mode)


def test_fixed_ops_match_numpy():
    x = arrays(3, (9, 11, 3))["image"]
    always = {"probability": 1}
    for chain, expected in [
        ([ops.flip(**always)], x[:, :, ::-1]),
        ([ops.vertical_flip(**always)], x[:, ::-1]),
        ([ops.flip(probability=0)], x),
        ([ops.pad(2)], padded(x, 2)),
        ([ops.pad(2, mode="reflect")], padded(x, 2, "reflect")),
        ([ops.center_crop((4, 4))], x[:, 2:6, 4:8]),
        ([ops.center_crop(4), ops.flip(**always), ops.pad(3)], padded(x[:, 2:6, 7:3:-1], 3)),
        (
            [ops.pad(1), ops.vertical_flip(**always), ops.center_crop(10)],
            padded(x, 1)[:, :0:-1, 2:12],
        ),
    ]:
        np.testing.assert_array_equal(applied(x, *chain), expected, str(chain))


@pytest.mark.parametrize(
    "op, pad, shape, places",
    [(ops.random_crop((3, 4)), 0, (3, 4), 12), (ops.pad_crop(1, mode="reflect"), 1, (6, 6), 9)],
)
def test_random_crops_are_uniform(op, pad, shape, places):
    x = arrays(1, (6, 6, 1))["image"]
    windows = np.lib.stride_tricks.sliding_window_view(padded(x, pad, "reflect")[0, ..., 0], shape)
    crops = applied(x.repeat(2000, 0), op)[..., 0]
    counts = (crops[:, None] == windows.reshape(places, *shape)).all(axis=(2, 3)).sum(axis=0)
    assert counts.sum() == 2000 and stats.chisquare(counts).pvalue > 1e-3


@needs_tensorflow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.programs
def test_moving_the_border_between_host_and_device_changes_no_pixel(seed):
    random = np.random.default_rng(seed)
    choices = [
        *(ops.pad_crop(3), ops.pad_crop(30), ops.flip(), ops.vertical_flip(), ops.pad(2)),
        *(
            ops.random_resized_crop((23, 18), interpolation="random"),
            ops.resize(40, antialias=False),
        ),
        ops.resize_center_crop(20, mode="border", fill=7, interpolation="bicubic"),
    ]
    chain = [choices[i] for i in random.permutation(8)[:4]] + [ops.random_crop(15), ops.flip()]
    data = source(20, (*random.integers(16, 60, 2), [3, 1, 4][seed % 3]))
    results = []
    for border in (0, 3, 6):
        pipeline = jd.Pipeline(
            data, batch_size=32, epochs=1, host=chain[:border], device=chain[border:]
        )
        results.append(pipeline.on_device(next(pipeline.as_numpy())))
    assert_same(results[1], results[0])
    assert_same(results[2], results[0])


@needs_tensorflow
@pytest.mark.parametrize("channels", [1, 3])
def test_the_host_mirrors_lines_of_every_length(channels):
    from jaxdata.host.runtime import kernels

    for width in range(1, 100):
        x = arrays(2, (2, width, channels))["image"]
        mirrored = kernels.jaxdata_window(x, [[0, 1, 0, 2, width - 1, -1, 0, width]] * 2, x.shape)
        np.testing.assert_array_equal(mirrored, x[:, :, ::-1])


def test_a_crop_larger_than_the_image_is_refused_by_name():
    with pytest.raises(ValueError, match=r"random_crop\(size=9\).*9x9 from images of 8x8"):
        jd.Pipeline(source(2), batch_size=2, host=[ops.random_crop(9)])

import ctypes
import mmap
import time

import numpy as np
import pytest
from support import needs_tensorflow

import jaxdata as jd

pytestmark = needs_tensorflow

ROW_BYTES = 128 * 128 * 3


def arrive(image, rows):
    """Whether the rows come into the page cache within 5 s, with nothing here reading them."""
    status, mincore = ctypes.create_string_buffer(1), ctypes.CDLL(None).mincore
    addresses = image.ctypes.data + (np.asarray(rows, np.int64) * ROW_BYTES + ROW_BYTES // 2)

    def is_cached(address):
        assert mincore(ctypes.c_void_p(address & -mmap.PAGESIZE), ctypes.c_size_t(1), status) == 0
        return status.raw[0] & 1

    for _ in range(100):
        if all(map(is_cached, addresses.tolist())):
            return True
        time.sleep(0.05)
    return False


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_block_shuffle_has_the_next_window_read_from_disk(tmp_path, hosts):
    # A sparse file takes no room, and none of it starts in the page cache.
    image = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.uint8, (50_000, 128, 128, 3))
    image.base.madvise(mmap.MADV_WILLNEED, 1000 * ROW_BYTES, ROW_BYTES)
    if not arrive(image, [1000]):
        pytest.skip("this file system does not read ahead on request")
    blocks = jd.BlockShuffle(block=4, window=64, lanes=hosts)
    pipeline = jd.Pipeline(jd.load(tmp_path / "a.npy"), batch_size=8, shuffle=blocks)
    with pipeline.as_numpy(process_index=0, process_count=hosts) as stream:
        for _ in range(32):  # The first window.
            next(stream)
    numbers = jd.Pipeline(
        jd.from_arrays(label=np.zeros(50_000, int)), batch_size=256, shuffle=blocks
    )
    assert arrive(image, np.split(numbers.batch_at(1)["_index"], hosts)[0])

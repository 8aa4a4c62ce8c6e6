"""The packed JPEG entry of another version of jaxdata. It uses only the public interface."""

import subprocess
import sys
from collections.abc import Iterable
from typing import Any


def jpeg(checkout: str, path: str, out: str, batch_size: int) -> Iterable[Any]:
    """Packs the files with that version, since it may not read this one's packs."""
    flags = [f"--data={path}", f"--out={out}", "--max_side=500", "--quality=90"]
    subprocess.run([sys.executable, "-m", "jaxdata", "pack", *flags], cwd=checkout, check=True)
    sys.path.insert(0, checkout)
    import jaxdata as jd

    assert jd.__file__.startswith(checkout)
    host = [jd.ops.random_resized_crop(224), jd.ops.flip()]
    return jd.Pipeline(jd.load(out), batch_size=batch_size, host=host).as_numpy()

"""Progress bars for slow preparation."""

from tqdm import tqdm


def progress(what: str, total: int | None, unit: str = " rows", done: int = 0) -> tqdm:
    """A bar on standard error that appears once the work has taken a second."""
    return tqdm(
        desc=what, total=total, initial=done, unit=unit, unit_scale=True, delay=1, mininterval=1
    )

"""Progress bars for slow preparation."""

from tqdm.std import TqdmDefaultWriteLock, tqdm


class _Bar(tqdm):
    """A bar that is safe to fork beside: it starts no thread, and shares no lock with a child."""

    monitor_interval = 0


# The default lock spans forked processes, and one that is killed while holding it blocks the rest.
_Bar.set_lock(TqdmDefaultWriteLock.th_lock)


def progress(what: str, total: int | None, unit: str = " rows", done: int = 0) -> tqdm:
    """A bar on standard error that appears once the work has taken a second."""
    timing = {"delay": 1, "mininterval": 1, "miniters": 1}
    return _Bar(desc=what, total=total, initial=done, unit=unit, unit_scale=True, **timing)

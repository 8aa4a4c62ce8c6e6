"""How every parser reports a file that it cannot read to its end."""

import contextlib
import errno
from collections.abc import Iterator

from jaxdata.errors import DataError


class CutOffError(DataError):
    """A file that is unreadable from some point on. `problem` is the message without its fix."""

    problem = ""


def cut_off(name: object, cause: object, fix: str = "Copy or write it again.") -> CutOffError:
    """The error for a file whose parser has failed with `cause`."""
    last = str(cause).strip().rpartition("\n")[2].lstrip("- ")
    problem = f"{name} is cut off or damaged ({last:.200})"
    error = CutOffError(f"{problem}. {fix}")
    error.problem = problem
    return error


@contextlib.contextmanager
def reported(name: object, *faults: type[Exception], kind: str = "") -> Iterator[None]:
    """Turns the `faults` that a parser raises into a `CutOffError`.

    `kind` is what the file was taken for, such as "an HDF5 file", if only its name may say so.
    """
    try:
        yield
    except faults as error:
        # A full disk is no damage, but a seek to a damaged offset gives EINVAL.
        if isinstance(error, DataError) or getattr(error, "errno", 0) not in (
            None,
            0,
            errno.EINVAL,
        ):
            raise
        other = f"If it is not {kind}, unpack or convert it. Otherwise copy" if kind else "Copy"
        raise cut_off(name, error, f"{other} or write it again.") from None

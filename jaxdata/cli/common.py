"""The flags and error handling that the commands and the launch scripts share."""

import contextlib
import json
import logging
import os
import sys
from collections.abc import Iterator
from typing import Any

from absl import flags

from jaxdata.data.source import Source
from jaxdata.formats.loading import load
from jaxdata.io import urls


def define_data_flags(values: flags.FlagValues, default: str | None = None) -> None:
    """Defines --data, --split and --options."""
    spec = "'sample', 'tfds:NAME', or a path, glob or URL."
    flags.DEFINE_string("data", default, spec, flag_values=values)
    flags.DEFINE_string("split", None, "The split, where there are several.", flag_values=values)
    options = 'Options of jd.load as JSON, such as \'{"image_key": "x"}\'.'
    flags.DEFINE_string("options", "{}", options, flag_values=values)


def define_ray_flag(values: flags.FlagValues) -> None:
    """Defines --ray, whose value is an address for `cluster.ordered_map`, or None."""
    purpose = "Do the work on the running Ray cluster at this HOST:PORT, or at 'auto'."
    flags.DEFINE_string("ray", None, purpose, flag_values=values)


def required(values: flags.FlagValues, name: str) -> Any:
    """Returns the value of a flag, and raises if the flag was not given."""
    if not values[name].value:
        raise ValueError(f"--{name} is required. See --help for examples.")
    return values[name].value


def load_options(values: flags.FlagValues, flag: str = "options") -> dict[str, Any]:
    """Parses the JSON of a flag such as --options into keyword arguments for `load`."""
    text = getattr(values, flag)
    with contextlib.suppress(json.JSONDecodeError):
        if isinstance(options := json.loads(text), dict):
            return options
    secret = "storage_options" in text
    found = "other text" if secret else urls.shown(text)
    raise ValueError(
        f'--{flag} must be a JSON object such as \'{{"labels": "y.npy"}}\'; found {found}'
    )


def load_source(values: flags.FlagValues) -> Source:
    """Loads the source that --data, --split and --options describe."""
    return load(required(values, "data"), values.split, **load_options(values))


@contextlib.contextmanager
def reported(program: str) -> Iterator[None]:
    """Hides TensorFlow's start-up logs, and turns a user's error into a message and an exit.

    Setting the environment variable JAXDATA_TRACEBACK shows the traceback instead.
    """
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    for name in ("absl", "tensorflow", "jax._src.xla_bridge"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        yield
    except (ValueError, TypeError, OSError, ImportError, MemoryError, flags.Error) as error:
        if os.environ.get("JAXDATA_TRACEBACK"):
            raise
        sys.exit(f"{program}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)

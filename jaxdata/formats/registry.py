"""Finds the format of a path, among the modules of this package and those that users register."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path

from jaxdata import formats
from jaxdata.data.source import Source
from jaxdata.formats.discovery import unknown
from jaxdata.formats.protocol import Format
from jaxdata.io.tree import Node

_registered: dict[str, Format] = {}


def register_format(
    name: str, recognises: Callable[[Path], bool], load: Callable[..., Source]
) -> None:
    """Teaches `jd.load` a format of your own, in this process.

    Your formats are tried before the built-in ones, the latest first. Globs, lists, URLs,
    `class_names=`, `fields=`, `image_key=None` and an array for `labels=` then work for them too.

    Args:
      name: A name for messages. Registering it again replaces the earlier format.
      recognises: Takes the `pathlib.Path` of a file or folder, and tells whether it is yours.
      load: `load(path, split, **options)` returns a source, made with `from_arrays`, `from_files`
        and the other public calls. Leave out the parameter `split` if your data has no splits.

    Returns:
      None.

    >>> import pathlib, tempfile, jaxdata as jd
    >>> register_format(
    ...     "prompts",
    ...     lambda path: path.suffix == ".prompts",
    ...     lambda path: jd.from_arrays(prompt=path.read_text().splitlines()),
    ... )
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "a.prompts").write_text("a cat\\na dog")
    ...     jd.load(f"{folder}/*.prompts")["prompt"].tolist()
    ['a cat', 'a dog']
    """
    if not isinstance(name, str) or not name or not callable(recognises) or not callable(load):
        raise TypeError(
            "register_format needs a name, a function recognises(path) and a function "
            f"load(path, split); found {name!r}, {recognises!r} and {load!r}."
        )
    _registered.pop(name, None)
    _registered[name] = Format(name, recognises, load)


def is_registered(found: Format) -> bool:
    """Whether a format is a user's."""
    return _registered.get(found.name) is found


def candidates(built_in: str | None) -> list[Format]:
    """The users' formats, and the built-in one of that name or, for None, all of those."""
    return [*_registered.values(), *(f for f in _built_in() if built_in in (None, f.name))]


def format_of(path: Path) -> Format:
    """Returns the first format that recognises a path, or raises an error that says what it is."""
    if found := _first_to_recognise(path):
        return found
    raise unknown.unknown(path, lambda file: _first_to_recognise(file) is not None)


def _first_to_recognise(path: Path) -> Format | None:
    for candidate in reversed(_registered.values()):
        if candidate.recognises(path):
            return candidate
    # The built-in formats also go by a file's extension, and would call these files damaged.
    unknown.refuse_placeholder(path)
    return next((candidate for candidate in _built_in() if _recognises(candidate, path)), None)


def _recognises(found: Format, path: Path) -> bool:
    return found.recognises(Node.of(path) if found.takes_nodes else path)


@functools.cache
def _built_in() -> list[Format]:
    found = pkgutil.iter_modules(formats.__path__, f"{formats.__name__}.")
    modules = [importlib.import_module(module.name) for module in found]
    every = [m.FORMAT for m in modules if hasattr(m, "FORMAT")]
    every += [found for m in modules for found in getattr(m, "FORMATS", ())]
    return sorted(every, key=lambda f: f.rank)

"""Finds the format of a path, among the modules of this package and those that users register."""

import contextlib
import functools
import importlib
import pkgutil
from collections.abc import Callable, Sequence
from pathlib import Path

from jaxdata import formats
from jaxdata.data.source import Source
from jaxdata.formats import shard_names, unknown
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


def formats_of(nodes: Sequence[Node]) -> list[Format]:
    """The format of each node. Of shards whose names differ only in a number, one is looked at."""
    if not nodes:
        return []
    keys = [shard_names.template(str(node)) for node in nodes]
    firsts = dict(reversed([*zip(keys, nodes, strict=True)]))
    each = nodes[0].tree.each
    like = dict(zip(firsts, each(format_of, list(firsts.values())), strict=True))

    def of(pair: tuple[str, Node]) -> Format:
        key, node = pair
        is_like = node is firsts[key] or (like[key].has_index and firsts[key].is_file())
        return like[key] if is_like else format_of(node)

    return each(of, [*zip(keys, nodes, strict=True)])


def format_of(node: Node) -> Format:
    """Returns the first format that recognises a node, or raises an error that says what it is."""
    if found := _first_to_recognise(node):
        return found
    raise unknown.unknown(node, lambda file: _first_to_recognise(file) is not None)


def _first_to_recognise(node: Node) -> Format | None:
    """A user's format needs a real path, so at first it sees only what is cheap to fetch."""
    users = list(reversed(_registered.values()))
    with contextlib.suppress(FileNotFoundError):
        if found := next((x for x in users if x.recognises(node.preview())), None):
            return found
    # The built-in formats also go by a file's extension, and would call these files damaged.
    unknown.refuse_placeholder(node)
    if found := next((x for x in _built_in() if x.recognises(node)), None):
        return found
    return next((x for x in users if x.recognises(node.local())), None)


@functools.cache
def _built_in() -> list[Format]:
    found = pkgutil.iter_modules(formats.__path__, f"{formats.__name__}.")
    modules = [importlib.import_module(module.name) for module in found]
    every = [m.FORMAT for m in modules if hasattr(m, "FORMAT")]
    every += [found for m in modules for found in getattr(m, "FORMATS", ())]
    return sorted(every, key=lambda f: f.rank)

"""Finds the subcommand, parses its flags, and turns a user's mistake into one message."""

import importlib
import sys
from collections.abc import Sequence

from absl import flags

from jaxdata.cli.common import reported
from jaxdata.io import urls

COMMANDS = {
    "bench": "measure how fast a data set streams",
    "pack": "write a data set in jaxdata's own format",
    "show": "describe a data set, and draw a batch of it",
    "verify": "check files against their checksums",
    "dedup": "find exact and near copies of images",
    "index": "scan shards once, and store their index for all hosts",
    "prepare": "fill the cache ahead of a job",
    "cache": "list the cache's entries, and remove outdated ones",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command that the arguments name, and returns the exit status."""
    name, *arguments = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("--help", "-h", "help"):
        lines = [f"  {command:8} {purpose}" for command, purpose in COMMANDS.items()]
        print("Usage: jaxdata COMMAND [--help] [flags], or jaxdata --version\n", *lines, sep="\n")
        print("\nExample:\n  jaxdata bench --data=sample")
        return 0
    if name == "--version":
        print("jaxdata", importlib.import_module("jaxdata").__version__)
        return 0
    if name not in COMMANDS:
        print(f"jaxdata: no command {name!r}. Choose from {', '.join(COMMANDS)}.", file=sys.stderr)
        return 2
    command = importlib.import_module(f"jaxdata.cli.{name}")
    values = flags.FlagValues()
    command.define_flags(values)
    if {"--help", "-h"} & set(arguments):
        print(command.__doc__, "Flags:", values.get_help(include_special_flags=True), sep="\n")
        return 0
    with reported(f"jaxdata {name}"):
        stray = values([name, *arguments])[1:]
        # A command's `ARGUMENT` is the flag that may also be given without its name.
        if stray and (flag := getattr(command, "ARGUMENT", None)) and not values[flag].present:
            values[flag].parse(stray.pop(0))
        if stray:
            found = urls.shown(stray[0])
            raise ValueError(f"unexpected argument {found!r}. Flags are written --name=value.")
        command.run(values)
    return 0

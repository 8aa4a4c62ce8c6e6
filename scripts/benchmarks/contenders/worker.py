"""Runs one contender in a process of its own: `worker.py MODULE FUNCTION JSON_ARGUMENTS`.

Each line on standard input is a number of seconds to measure for. It imports no jaxdata, since
peers run in their own environments.
"""

import importlib
import json
import os
import runpy
import sys
from pathlib import Path


def main() -> None:
    rate = runpy.run_path(str(Path(__file__).parents[3] / "jaxdata/cli/measure.py"))["rate"]
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Peers print.
    module, function, arguments = sys.argv[1:]
    options = json.loads(arguments)
    batches = iter(getattr(importlib.import_module(module), function)(**options))
    next(batches)
    print("ready", file=answers)
    for line in sys.stdin:
        # What was prefetched while the others ran is not this round's work.
        rate(batches, options["batch_size"], float(line) / 2)
        print(json.dumps(rate(batches, options["batch_size"], float(line))), file=answers)
    os._exit(0)  # Some peers never stop their threads.


if __name__ == "__main__":
    main()

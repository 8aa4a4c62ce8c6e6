"""Runs one contender from a cold start: `cold.py MODULE FUNCTION JSON_ARGUMENTS JSON_LIMITS`.

It prints the seconds to the first batch, the rate after it, and the peak memory. The limits are
`cores`, to run on; `seconds`; and `digest`, for a checksum of all batches.
"""

import importlib
import json
import os
import signal
import sys
import time
import zlib
from pathlib import Path


def main() -> None:
    module, function = sys.argv[1:3]
    options, limits = map(json.loads, sys.argv[3:])
    os.setpgid(0, 0)
    os.sched_setaffinity(0, limits["cores"])
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Peers print.
    make = getattr(importlib.import_module(module), function)
    began, times, digest = time.perf_counter(), [], 0
    for batch in (stream := make(**options)):
        times.append(time.perf_counter())
        for name in sorted(batch) if limits.get("digest") else ():
            digest = zlib.crc32(batch[name].tobytes(), digest)
        if times[-1] - times[0] >= limits["seconds"]:
            break
    result = {
        "first_batch_seconds": times[0] - began,
        "seconds": times[-1] - began,
        "per_second": (len(times) - 1) * options["batch_size"] / max(times[-1] - times[0], 1e-9),
        "batches": len(times),
        "digest": digest,
        "peak_mb": int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024,
        "stats": stream.stats() if hasattr(stream, "stats") else None,
    }
    print(json.dumps(result), file=answers)
    os.killpg(0, signal.SIGKILL)  # Peers leave workers and downloads running.


if __name__ == "__main__":
    main()

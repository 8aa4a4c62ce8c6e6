"""Draws the README's chart: `python scripts/benchmarks/chart.py *.json > docs/speed.svg`.

The files hold what `compare.py --json` and `decode_speed.py --json` print. Each job gets two bars:
jaxdata, and the peer that is fastest at that job for each CPU-second.
"""

import html
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# For each suite of `compare.py`: its title, our entry, and the peers that do the same work.
SUITES = {
    "cifar": ("CIFAR: pad, crop and flip", "jaxdata as_numpy", ("FFCV", "Grain")),
    "jpeg": ("Packed ImageNet JPEGs", "jaxdata packed", ("FFCV packed",)),
}
WIDTH, LABELS, BARS, LINE = 720, 250, 300, 18


def jobs(results: dict[str, Any]) -> Iterator[tuple[str, float, str, float]]:
    """Yields each job's title, our rate, and the fastest peer with its rate."""
    found = [(*SUITES[name], results[name]["rates"]) for name in SUITES if name in results]
    for job in results.get("files", {}).values():
        found.append((job["title"], "jaxdata", (job["best_peer"],), job["rates"]))
    for title, ours, peers, rates in found:
        by_cpu = {name: rate["per_cpu_second"] for name, rate in rates.items()}
        if best := max(by_cpu.keys() & set(peers), key=by_cpu.__getitem__, default=None):
            yield title, by_cpu[ours], best.removesuffix(" packed"), by_cpu[best]


def main() -> None:
    results: dict[str, Any] = {}
    for path in sys.argv[1:]:
        for suite, found in json.loads(Path(path).read_text()).items():
            results[suite] = results.get(suite, {}) | found  # Jobs may be run one at a time.
    heading = "Images for each CPU-second, beside the fastest peer. Files get a random crop of 224."
    shapes, y = [f'<text x="10" y="22" font-weight="bold">{heading}</text>'], 26
    for title, ours, peer, theirs in jobs(results):
        y += 8
        shapes.append(
            f'<text x="{LABELS - 8}" y="{y + 1.5 * LINE}" text-anchor="end">{html.escape(title)}'
            "</text>"
        )
        for name, rate, colour in (("jaxdata", ours, "#0072b2"), (peer, theirs, "#888")):
            y += LINE
            length, rounded = BARS * rate / max(ours, theirs), float(f"{rate:.3g}")
            ratio = f" ({ours / theirs:.1f}x)" * (name == "jaxdata")
            shapes += [
                f'<rect x="{LABELS}" y="{y - 13}" width="{length:.1f}" height="16" '
                f'fill="{colour}"/>',
                f'<text x="{LABELS + length + 6:.1f}" y="{y}">{name} {rounded:,.0f}{ratio}</text>',
            ]
    size = f'width="{WIDTH}" height="{y + 14}"'
    print(
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    print(f'<rect {size} fill="white"/>', *shapes, "</svg>", sep="\n")


if __name__ == "__main__":
    main()

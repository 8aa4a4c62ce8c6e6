"""Draws the README's chart: `python scripts/benchmarks/chart.py < results.json > docs/speed.svg`.

The input is what `compare.py --json` prints.
"""

import html
import json
import sys

TITLES = {
    "cifar": "CIFAR: shuffle, pad, crop and flip",
    "jpeg": "ImageNet JPEGs: random resized crop to 224 and flip",
}
LIMITS = ("bare gather",)
# These entries do other work than the title says, or are not something that a user can choose.
OTHERS = ("RandAugment", "bicubic", "no checksums", "checkout")
WIDTH, LABELS, BARS, LINE = 720, 210, 420, 22


def main() -> None:
    results, shapes, y = json.load(sys.stdin), [], 0
    for suite in filter(results.__contains__, TITLES):
        rates = {name: rate["per_second"] for name, rate in results[suite]["rates"].items()}
        rates = {name: rate for name, rate in rates.items() if not any(x in name for x in OTHERS)}
        y += LINE + 6
        shapes.append(f'<text x="10" y="{y}" font-weight="bold">{TITLES[suite]} (images/s)</text>')
        for name, rate in sorted(rates.items(), key=lambda item: -item[1]):
            y += LINE
            length, rounded = BARS * rate / max(rates.values()), float(f"{rate:.3g}")
            colour = (
                "#0072b2" if name.startswith("jaxdata") else "#ddd" if name in LIMITS else "#888"
            )
            label = html.escape(f"limit: {name}" if name in LIMITS else name)
            shapes += [
                f'<text x="{LABELS - 8}" y="{y}" text-anchor="end">{label}</text>',
                f'<rect x="{LABELS}" y="{y - 13}" width="{length:.1f}" height="16" '
                f'fill="{colour}"/>',
                f'<text x="{LABELS + length + 6:.1f}" y="{y}">{rounded:,.0f}</text>',
            ]
    size = f'width="{WIDTH}" height="{y + 14}"'
    print(
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    print(f'<rect {size} fill="white"/>', *shapes, "</svg>", sep="\n")


if __name__ == "__main__":
    main()

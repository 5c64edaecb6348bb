"""Draws side_by_side.py's figures: `chart.py start.json > start.svg`."""

import json
import math
import sys
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

PANELS = {
    "process_to_first_step_ms": "Process start to first step",
    "model_to_first_step_ms": "Model ready to first step",
    "step_ms": "Steady step",
}
NAMES, PANEL, PLOT, TOP, ROW = 232, 246, 170, 82, 24
OURS, THEIRS, INK, FAINT, GRID = "#0b63c5", "#7b828a", "#1f2328", "#59636e", "#e1e4e8"


def duration(ms: float) -> str:
    rounded = float(f"{ms:.3g}")
    return f"{rounded / 1e3:g} s" if rounded >= 1e3 else f"{rounded:g} ms"


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(words)}</text>'


def line(x1: float, y1: float, x2: float, y2: float, colour: str, width: float = 1) -> str:
    ends = f'x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}"'
    return f'<line {ends} stroke="{colour}" stroke-width="{width}"/>'


def dots(left: float, figures: list[dict[str, float]], colours: list[str]) -> Iterator[str]:
    """On a logarithmic scale, where the length of a bar would mean nothing."""
    low = math.floor(math.log10(min(figure["least"] for figure in figures)))
    high = max(low + 1, math.ceil(math.log10(max(figure["most"] for figure in figures))))
    bottom = TOP + ROW * len(figures)

    def place(ms: float) -> float:
        return left + PLOT * (math.log10(ms) - low) / (high - low)

    for power in range(low, high + 1):
        x = place(10.0**power)
        yield line(x, TOP, x, bottom, GRID)
        if (power - low) % math.ceil((high - low) / 4) == 0:
            style = f'font-size="10" fill="{FAINT}" text-anchor="middle"'
            yield text(x, bottom + 14, duration(10.0**power), style)
    for row, (figure, colour) in enumerate(zip(figures, colours, strict=True)):
        y = TOP + ROW * (row + 0.5)
        yield line(place(figure["least"]), y, place(figure["most"]), y, colour, 2)
        yield f'<circle cx="{place(figure["median"]):.1f}" cy="{y:.1f}" r="4.5" fill="{colour}"/>'
        yield text(place(figure["most"]) + 9, y + 4, duration(figure["median"]))


def bars(left: float, figures: list[dict[str, float]], colours: list[str]) -> Iterator[str]:
    scale = PLOT / max(figure["most"] for figure in figures)
    for row, (figure, colour) in enumerate(zip(figures, colours, strict=True)):
        y = TOP + ROW * (row + 0.5)
        yield line(left, y, left + scale * figure["median"], y, colour, 12)
        yield line(left + scale * figure["least"], y, left + scale * figure["most"], y, INK, 2)
        yield text(left + scale * figure["most"] + 6, y + 4, duration(figure["median"]))


def caption(results: dict[str, Any]) -> str:
    driver = results["driver"]
    parts = [results["gpu"]["name"], driver["release"] and f"driver {driver['release']}"]
    parts.append(results["torch"] and f"PyTorch {results['torch']}")
    return ", ".join(filter(None, parts))


def draw(results: dict[str, Any]) -> str:
    contenders = list(results["contenders"].values())
    colours = [OURS if one["is_megaaot"] else THEIRS for one in contenders]
    bottom = TOP + ROW * len(contenders)
    width, height = NAMES + PANEL * len(PANELS), bottom + 62
    title = f"Starting to train {results['model']}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        f'height="{height}" font-family="Arial, sans-serif" font-size="12" fill="{INK}">',
        f"<title>{escape(title)}</title>",
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
        text(16, 26, title, 'font-size="16" font-weight="bold"'),
        text(16, 44, caption(results), f'fill="{FAINT}"'),
    ]
    for row, one in enumerate(contenders):
        name = one["title"] + (" *" if one["doubts"] else "")
        style = f'fill="{OURS}" font-weight="bold"' if one["is_megaaot"] else ""
        parts.append(text(16, TOP + ROW * (row + 0.5) + 4, name, style))
    for index, (figure, heading) in enumerate(PANELS.items()):
        left, plot = NAMES + PANEL * index, bars if figure == "step_ms" else dots
        parts.append(text(left, TOP - 10, heading, 'font-weight="bold"'))
        parts += plot(left, [one["figures"][figure] for one in contenders], colours)
    notes = [
        "Less is better. Medians of new processes, with a line for their range. "
        "The start-up scales are logarithmic.",
        "From C, filling the weights is left out. A manifest has its own kernels.",
    ]
    if any(one["doubts"] for one in contenders):
        notes[1] += " * Did not run as requested."
    for index, note in enumerate(notes):
        parts.append(text(16, bottom + 36 + 15 * index, note, f'font-size="11" fill="{FAINT}"'))
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    sys.stdout.write(draw(json.loads(Path(sys.argv[1]).read_text())))

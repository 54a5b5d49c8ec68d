"""Draws docs/performance.svg from the table of transfer engines in docs/performance.md."""

import html
import re
import statistics
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).resolve().parent.parent / "docs" / "performance.md"
CHART = PAGE.with_suffix(".svg")

TABLE_HEADER = "| Way | Step | Trainer stall | Server pause |"

TITLE = "Seconds for one sync, over loopback TCP on 2 cores. Shorter is better."
PANELS = ("The whole step", "The trainer stands still", "The server stands still")
CUT_NOTE = "All panels have the same scale. A pointed bar is too long for it."

MARGIN, LABEL_WIDTH, PANEL_WIDTH, BAR_WIDTH, BAR_HEIGHT, ROW_HEIGHT = 12, 262, 212, 146, 16, 26
OURS, THEIRS, FAINT = "#1a7f64", "#8c959f", "#59636e"

# A step of more than this many times the median is cut short, or it would flatten all other bars.
OUTLIER_FACTOR = 3


class Row(NamedTuple):
    way: str
    seconds: list[str]  # One for each panel, with the page's own digits.


def read_rows(page: str) -> list[Row]:
    """Raises ValueError if the table is missing, or has a cell that is not a time."""
    _, found, rest = page.partition(f"{TABLE_HEADER}\n")
    if not found:
        raise ValueError(f"{PAGE.name} has no table with the header {TABLE_HEADER!r}")
    rows = []
    for line in rest.partition("\n\n")[0].splitlines()[1:]:
        way, *times = (cell.strip(" *") for cell in line.strip("|").split("|"))
        if len(times) != len(PANELS) or not all(re.fullmatch(r"\d+(\.\d+)? s", t) for t in times):
            raise ValueError(f"{PAGE.name}: {line!r} needs three times, each written as '0.25 s'")
        rows.append(Row(way, [time.removesuffix(" s") for time in times]))
    return rows


def full_scale(rows: list[Row]) -> float:
    """Returns the seconds of a bar that fills its panel."""
    steps = [float(row.seconds[0]) for row in rows]
    return max(step for step in steps if step <= OUTLIER_FACTOR * statistics.median(steps))


def top_of(line: int) -> int:
    return MARGIN + line * ROW_HEIGHT


def text(x: float, line: int, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{top_of(line) + 13}"{style}>{html.escape(words)}</text>'


def bar(x: int, line: int, seconds: str, scale: float, colour: str) -> list[str]:
    """Returns a bar and its figure. A bar that is off the scale ends in a point."""
    length = round(BAR_WIDTH * min(float(seconds) / scale, 1))
    point = BAR_HEIGHT if float(seconds) > scale else 0
    half = BAR_HEIGHT // 2
    outline = f"M{x} {top_of(line)} h{length} l{point} {half} l{-point} {half} H{x} z"
    return [f'<path d="{outline}" fill="{colour}"/>', text(x + length + point + 5, line, seconds)]


def draw(page: str) -> str:
    rows = read_rows(page)
    scale = full_scale(rows)
    lefts = [MARGIN + LABEL_WIDTH + panel * PANEL_WIDTH for panel in range(len(PANELS))]
    bold = ' font-weight="bold"'

    shapes = [text(MARGIN, 0, TITLE)]
    shapes += [text(x, 1, title, bold) for x, title in zip(lefts, PANELS, strict=True)]
    for line, row in enumerate(rows, start=2):
        is_ours = row.way.startswith("rdmad")
        shapes.append(text(MARGIN, line, row.way, bold if is_ours else ""))
        for x, seconds in zip(lefts, row.seconds, strict=True):
            shapes += bar(x, line, seconds, scale, OURS if is_ours else THEIRS)
    shapes.append(text(lefts[0], len(rows) + 2, CUT_NOTE, f' fill="{FAINT}"'))

    size = f'width="{lefts[-1] + PANEL_WIDTH}" height="{top_of(len(rows) + 3)}"'
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([start, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(draw(PAGE.read_text()))

"""Draws docs/performance.svg from the first table in docs/performance.md."""

import html
import re
from pathlib import Path

PAGE = Path(__file__).resolve().parent.parent / "docs" / "performance.md"
CHART = PAGE.with_suffix(".svg")

WIDTH, LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT = 760, 330, 360, 24
OURS, THEIRS = "#1a7f64", "#8c959f"


def read_rows(page: str) -> list[tuple[str, str, str]]:
    """Returns each row's group, which is empty after the group's first, its way and its seconds."""
    table = page[page.index("\n|---") :].partition("\n\n")[0]
    return re.findall(r"^\| *([^|]*?) *\| ([^|]+) \| ([\d.]+) s \|", table, re.MULTILINE)


def text(x: float, row: int, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{row * ROW_HEIGHT + 17}"{style}>{html.escape(words)}</text>'


def draw(page: str) -> str:
    rows = read_rows(page)
    slowest = max(float(seconds) for _, _, seconds in rows)
    shapes = [text(10, 0, "Seconds from the first push to the last install. Shorter is better.")]
    row = 1
    for group, way, seconds in rows:
        if group:
            shapes.append(text(10, row, group, ' font-weight="bold"'))
            row += 1
        length = BAR_WIDTH * float(seconds) / slowest
        shapes += [
            text(24, row, way),
            f'<rect x="{LABEL_WIDTH}" y="{row * ROW_HEIGHT + 4}" width="{length:.0f}" '
            f'height="{ROW_HEIGHT - 8}" fill="{OURS if way.startswith("rdmad") else THEIRS}"/>',
            text(LABEL_WIDTH + length + 6, row, seconds),
        ]
        row += 1
    size = f'width="{WIDTH}" height="{row * ROW_HEIGHT + 8}"'
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    )
    return "\n".join([start, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    CHART.write_text(draw(PAGE.read_text()))

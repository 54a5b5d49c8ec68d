"""The chart of docs/performance.md is drawn from that page's table."""

import re

import pytest

from tools import chart


def page(*rows):
    other_table = "| Item | Value |\n|---|---|\n| Noise | 9 s |\n"
    return "\n".join([other_table, chart.TABLE_HEADER, "|---|---|---|---|", *rows, "", other_table])


def test_the_chart_shows_the_figures_in_the_docs():
    assert chart.CHART.read_text() == chart.draw(chart.PAGE.read_text()), "run ./dev format"


def test_bars_share_one_scale_and_only_those_beyond_it_are_cut():
    svg = chart.draw(
        page(
            "| rdmad | **1.0 s** | 0.2 s | 0.1 s |",
            "| live | 2.0 s | 2.0 s | 2.0 s |",
            "| slow | 50 s | 30 s | 0.5 s |",
        )
    )
    bars = re.findall(r'<path d="M\d+ \d+ h(\d+) l(\d+) .*\n<text[^>]*>([^<]*)', svg)
    lengths, points, figures = zip(*bars, strict=True)
    assert figures == ("1.0", "0.2", "0.1", "2.0", "2.0", "2.0", "50", "30", "0.5")
    shares = [int(length) / chart.BAR_WIDTH for length in lengths]
    assert shares == pytest.approx([0.5, 0.1, 0.05, 1, 1, 1, 1, 1, 0.25], abs=0.005)
    assert [f for f, point in zip(figures, points, strict=True) if point != "0"] == ["50", "30"]


@pytest.mark.parametrize("cells", ["1 s | 67 ms | 1 s", "1 s | | 1 s", "1 s | 1 s"])
def test_a_row_that_cannot_be_drawn_is_an_error(cells):
    with pytest.raises(ValueError, match=r"rdmad.*needs three times"):
        chart.draw(page(f"| rdmad | {cells} |"))


def test_a_page_without_the_table_is_an_error():
    with pytest.raises(ValueError, match="no table with the header"):
        chart.draw("# Performance\n")

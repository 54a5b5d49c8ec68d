"""The recipes of docs/trainers.md, so that the tests run what the page says."""

import re
from pathlib import Path

_PAGE = Path(__file__).parents[2] / "docs" / "trainers.md"


def recipe(heading):
    """The first block of code under that heading."""
    _, section = _PAGE.read_text().split(f"\n## {heading}\n")
    return re.search(r"```\w+\n(.*?)```", section.split("\n## ")[0], re.DOTALL)[1]

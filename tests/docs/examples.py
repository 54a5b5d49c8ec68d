"""The blocks of code in the manual, so that tests run what the pages say."""

import ast
import asyncio
import inspect
import re
import textwrap
from dataclasses import dataclass, field, replace

from tools.cluster import ROOT

_FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Example:
    page: str
    line: int  # Of the opening fence.
    text: str = field(repr=False)

    def replacing(self, old, new):
        """The block with a placeholder, such as a server's address, filled in."""
        assert old in self.text, f"{self} no longer has {old!r}"
        return replace(self, text=self.text.replace(old, new))

    def paragraphs(self):
        """The parts between blank lines, for a block that shows several processes' code."""
        parts, line = [], self.line
        for text in self.text.split("\n\n"):
            parts.append(replace(self, line=line, text=text))
            line += text.count("\n") + 2
        return parts

    def run(self, **names):
        """Runs a Python block, which may use `await`, with the names that its page assumes.

        Returns the names as the block left them. A traceback shows the page's own lines.
        """
        source = "\n" * self.line + self.text
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        outcome = eval(compile(source, ROOT / self.page, "exec", flags), names)
        if inspect.iscoroutine(outcome):
            asyncio.run(outcome)
        return names


def examples_of(page, language="python"):
    text = (ROOT / page).read_text()
    return [
        Example(page, text.count("\n", 0, block.start()) + 1, textwrap.dedent(block[3]))
        for block in _FENCED.finditer(text)
        if block[2] == language
    ]


def example(page, phrase, language="python"):
    """The one block of the page that contains the phrase.

    Give literal strings: test_every_example_runs.py finds these calls by reading the tests.
    """
    found = [block for block in examples_of(page, language) if phrase in block.text]
    if len(found) != 1:
        raise LookupError(f"{page} has {len(found)} {language} blocks with {phrase!r}, not one")
    return found[0]

"""Two types of one name break the one-definition rule, and the linker seldom says so.

Some folders share a namespace, as client/pull and daemon/pull do, and tests link both.
"""

import collections
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDERS = ("client", "common", "daemon", "kernels", "tests", "transports")
TYPE = re.compile(r"(?:class|struct|enum class) (?:alignas\(.*\) )?(\w+)(?: final)?(?: : .*)? \{")


def types_in(header):
    """Yields the full names of those at namespace scope. It relies on the project's format."""
    namespaces = []
    for line in header.read_text().splitlines():
        if match := re.fullmatch(r"namespace ([\w:]+?)(?:::inline \w+)? \{", line):
            namespaces.append(match[1])
        elif line.startswith("}  // namespace "):
            namespaces.pop()
        elif match := TYPE.match(line):
            yield "::".join([*namespaces, match[1]])


def test_no_two_headers_define_the_same_type():
    headers = collections.defaultdict(list)
    for header in (path for folder in FOLDERS for path in (ROOT / folder).rglob("*.h")):
        for name in types_in(header):
            headers[name].append(header.relative_to(ROOT))
    assert {"rdmad::Client", "rdmad::Mailbox", "rdmad::pull::PullService"} <= headers.keys()
    assert {name: paths for name, paths in headers.items() if len(paths) > 1} == {}

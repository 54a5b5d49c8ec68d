"""Each Python block of the manual has a test, here or beside the framework that it needs."""

import ast

from tests.docs.examples import example, examples_of
from tools.cluster import ROOT

# For each block that a CPU cannot run, (page, phrase) and the reason.
NOT_ON_A_CPU = {}


def taken_by_tests():
    """The arguments of each call of `example`. Reading the files needs no framework installed."""
    for path in (ROOT / "tests").rglob("*.py"):
        source = path.read_text()
        if "tests.docs.examples import" not in source:
            continue
        for node in ast.walk(ast.parse(source)):
            is_call = isinstance(node, ast.Call) and ast.unparse(node.func) == "example"
            if is_call and all(isinstance(argument, ast.Constant) for argument in node.args):
                yield [argument.value for argument in node.args]


def test_every_python_block_is_run_by_a_test():
    pages = [str(path.relative_to(ROOT)) for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]]
    blocks = {block for page in pages for block in examples_of(page)}
    covered = {example(*arguments) for arguments in [*taken_by_tests(), *NOT_ON_A_CPU]}
    assert blocks & covered
    untested = sorted(f"{block.page}:{block.line}" for block in blocks - covered)
    assert not untested, f"no test takes these blocks with example(page, phrase): {untested}"

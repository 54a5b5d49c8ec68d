"""TorchStore itself needs Monarch and another torch, so its source is read and not run."""

import ast
import importlib.metadata
import inspect

import pytest

import rdmad.torchstore


@pytest.mark.short
def test_every_call_takes_the_same_arguments_in_the_same_order():
    source = importlib.metadata.distribution("torchstore").locate_file("torchstore/api.py")
    calls = {
        node.name: [argument.arg for argument in node.args.args + node.args.kwonlyargs]
        for node in ast.parse(source.read_text()).body
        if isinstance(node, ast.AsyncFunctionDef) and not node.name.startswith("_")
    }
    assert len(calls) > 8
    for name in calls:
        ours = getattr(rdmad.torchstore, name)
        assert inspect.iscoroutinefunction(ours)
        assert list(inspect.signature(ours).parameters)[: len(calls[name])] == calls[name]

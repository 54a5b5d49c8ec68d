import sys

from tests.python.helpers import run_script


def test_no_adapter_imports_a_framework_until_it_is_used():
    source = """
        import importlib.metadata, sys, rdmad.sglang, rdmad.vllm
        (plugin,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="rdmad")
        assert callable(plugin.load())
        print([name for name in ("torch", "vllm", "sglang") if name in sys.modules])
    """
    assert run_script(source, python=sys.executable) == "[]"

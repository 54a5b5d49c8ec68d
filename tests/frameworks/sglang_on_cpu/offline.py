"""A program that updates SGLang's `Engine` class, in place of a server."""

import json
import sys
import types

import sglang

from rdmad.sglang import LOAD_FORMAT
from tests.docs.examples import example
from tests.frameworks.sglang_on_cpu.server import PROMPT


def main():
    from sglang.srt.server_args import prepare_server_args

    arguments = prepare_server_args([*sys.argv[1:], f"--custom-weight-loader={LOAD_FORMAT}"])
    engine = sglang.Engine(server_args=arguments)

    def generate():
        sampling = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
        return engine.generate(input_ids=PROMPT, sampling_params=sampling)["output_ids"]

    def update_and_generate(*arguments):
        success, message = engine.update_weights_from_tensor(*arguments)
        assert success, message
        results.append(generate())
        return success, message

    results = [generate()]
    watched = types.SimpleNamespace(update_weights_from_tensor=update_and_generate)
    example("docs/sglang.md", "update_weights_from_tensor").run(engine=watched, step=1)
    print(f"Results: {json.dumps(results)}", flush=True)
    engine.shutdown()


if __name__ == "__main__":
    main()

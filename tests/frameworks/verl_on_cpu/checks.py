"""What the tests of both engines share."""

import pytest

from tests.frameworks.skips import Gap
from tests.frameworks.vllm_on_cpu import IS_OLD

from . import probes

MARKS = [
    Gap.NO_VERL_ACTORS.mark(not IS_OLD),
    pytest.mark.timeout(900),  # A test may start Ray, the actors and a server.
]

# In log-probability. bfloat16 is off by a few hundredths.
_TOLERANCE = 0.12


def lora(*, merge):
    return "model.lora_rank=8", f"model.lora.merge={merge}", "actor.optim.lr=0.04"


def assert_serves_the_actors(job, probe=probes.logprobs, *arguments):
    """Each token has the probability that the actors' own forward pass gives it.

    The answer from before the sync must not, or stale weights would pass too. Returns the new one.
    """

    def distance(answer):
        theirs = job.on_actors(probe, *arguments, answer["token_ids"])[0]
        return max(abs(a - b) for a, b in zip(theirs, answer["log_probs"], strict=True))

    answer = job.answer()
    assert (off := distance(answer)) < _TOLERANCE, f"{off=}, in {answer}"
    assert job.checked is None or distance(job.checked) > 2 * _TOLERANCE
    job.checked = answer
    return answer

"""What a test does when this machine lacks something that ./dev test provides."""

import os

import pytest


def missing(reason):
    """Skips the test. In CI it fails, because a skip there would hide a gap in ./dev."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)

WARM_UPS = 3


class Targets:
    """Prints each figure beside its target, and remembers a miss."""

    def __init__(self):
        self.missed = False

    def check(self, what, figure, met):
        self.missed |= not met
        print(f"  {what}: {figure}  [{'met' if met else 'MISSED'}]", flush=True)

import statistics

WARM_UPS = 3


def median_of(steps, field):
    return statistics.median(step[field] for step in steps[WARM_UPS:])


class Targets:
    """Prints each figure beside its target, and remembers a miss."""

    def __init__(self):
        self.missed = False

    def at_most(self, what, ratio, most):
        self.check(f"{what}, at most {most}x", f"{ratio:.2f}x", ratio <= most)

    def at_least(self, what, ratio, least):
        self.check(f"{what}, at least {least}x", f"{ratio:.2f}x", ratio >= least)

    def check(self, what, figure, met):
        self.missed |= not met
        print(f"  {what}: {figure}  [{'met' if met else 'MISSED'}]", flush=True)

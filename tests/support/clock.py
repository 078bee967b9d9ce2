import time


class Clock:
    """A fake clock that changes only through `advance_time` or by assigning `now`."""

    def __init__(self):
        self.now = float(int(time.time()))

    def __call__(self):
        return self.now

    def advance_time(self, seconds):
        self.now += seconds

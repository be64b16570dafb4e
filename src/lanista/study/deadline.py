"""The timeout of one call of `search`."""

import math
import time

TIMED_OUT = "the timeout was reached"
MOST_SECONDS_TO_FIRST_TRIAL = 30.0


class Deadline:
    """Any thread may read it."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout or math.inf
        self._end, self._held_until = time.monotonic() + self._timeout, -math.inf
        self._grace = max(2.0, 0.1 * (timeout or 0))

    @property
    def seconds_left(self) -> float:
        return self._end - time.monotonic()

    @property
    def grace_left(self) -> float:
        """A trial that is nearly done at the deadline is worth a short wait."""
        return self.seconds_left + self._grace

    @property
    def is_far_off(self) -> bool:
        return self.seconds_left >= self._timeout / 2

    @property
    def has_passed(self) -> bool:
        return time.monotonic() > max(self._held_until, self._end)

    def hold_for_first_trial(self) -> None:
        """Where only workers train, a timeout shorter than their start would end every call with nothing done."""
        self._held_until = time.monotonic() + MOST_SECONDS_TO_FIRST_TRIAL

    def note_trial_started(self) -> None:
        """If the wait for it took all the time, the timeout counts from now."""
        if self._held_until > -math.inf and self.seconds_left < 0:
            self._end = time.monotonic() + self._timeout
        self._held_until = -math.inf

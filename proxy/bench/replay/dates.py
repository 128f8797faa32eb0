"""Runs the command line with a local date that another process can move by a day.

No clock is set. The process changes its time zone, between two that are 24 hours apart.
"""

import os
import signal
import time

NEXT_DAY_SIGNAL, FIRST_DAY_SIGNAL = signal.SIGUSR1, signal.SIGUSR2


def _set_zone(number: int, _: object = None) -> None:
    os.environ["TZ"] = "EAST-12" if number == NEXT_DAY_SIGNAL else "WEST+12"
    time.tzset()


if __name__ == "__main__":
    import runpy

    _set_zone(FIRST_DAY_SIGNAL)
    for day in (NEXT_DAY_SIGNAL, FIRST_DAY_SIGNAL):
        signal.signal(day, _set_zone)
    runpy.run_module("proxy", run_name="__main__")

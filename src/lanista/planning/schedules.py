"""The schedules that can be asked for by name. Importing the solvers, which load Numba, is not needed to check one."""

ORDERS = ("1f1b", "zero-bubble", "interleaved", "gpipe")
"""Those with a flush. The schedule "flush" is the best of them, or of the solvers' own."""
STALE = {"periodic": "two-version", "1f1b*": "two-version", "stash": "stash"}
"""Those without, each with its rule for updates, as in `Plan.updates`."""
SCHEDULES = ("flush", *ORDERS, *STALE)

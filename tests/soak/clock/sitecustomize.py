"""Shifts a process's wall clock by the seconds in the name of the link SOAK_CLOCK."""

import os
import time

_real = time.time
time.time = lambda: _real() + float(os.readlink(os.environ["SOAK_CLOCK"]))
time.time_ns = lambda: int(time.time() * 1e9)

"""Marks the thread that runs a check, whose passes an attached hook neither counts nor steers."""

import threading


class _Checking(threading.local):
    active = False


CHECKING = _Checking()

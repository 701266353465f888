"""Runs a program in this process's place, as far as signals can tell: it gets them all, and does not outlive us."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager

from moescope.errors import MoescopeError

_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_STOPS = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_FROM_TERMINAL = (signal.SIGINT, signal.SIGQUIT, signal.SIGWINCH, *_STOPS)
_SI_KERNEL = 0x80
_PR_SET_PDEATHSIG = 1


@contextmanager
def signals_held() -> Iterator[Set[int]]:
    """Keeps every signal for `run_child`, and yields those that were blocked before. Enter it before any thread starts.

    Unlike a handler, this tells who sent a signal, and still lets a real fault of this process end it.
    """
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        yield blocked
    finally:
        while signal.sigtimedwait(_SIGNALS, 0):  # One that came too late must not replace the program's status.
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def run_child(program: list[str], environment: Mapping[str, str], blocked: Set[int]) -> int:
    """The program's exit status, or minus the signal that ended it."""
    parent, prctl = os.getpid(), ctypes.CDLL(None).prctl
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # While it is ignored, the child's end goes unnoticed.

    def prepare() -> None:
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)
        signal.signal(signal.SIGCHLD, on_child)
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    early = signal.sigpending()
    try:
        # The shell's open files are the program's. The agent's own are not inheritable.
        child = subprocess.Popen(program, env=environment, close_fds=False, preexec_fn=prepare)
    except OSError as error:
        raise MoescopeError(f"cannot run {program[0]!r}: {error.strerror}") from None
    while child.poll() is None:
        received = signal.sigwaitinfo(_SIGNALS)
        number = received.si_signo
        # A terminal sends its signals to the whole process group, and so to a child that was there already.
        delivered = received.si_code == _SI_KERNEL and number in _FROM_TERMINAL and number not in early
        early -= {number}
        if not delivered and received.si_pid not in (parent, child.pid):
            child.send_signal(number)
        if number in _STOPS:  # The shell waits for this process to stop.
            signal.raise_signal(number)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
            signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    return child.returncode

"""Executes a command with PR_SET_PDEATHSIG, so that it gets SIGTERM when its parent dies.

Usage: python pdeathsig.py PARENT_PID COMMAND...

A program of its own, because `preexec_fn` runs Python's fork hooks, which swallow the exception of
a signal handler, and can deadlock a parent that has threads.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    if os.getppid() == int(sys.argv[1]):  # or else it died too early for the signal
        os.execv(sys.argv[2], sys.argv[2:])

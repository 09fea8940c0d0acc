"""Starts child processes that survive a stop signal, but never outlive their parent.

Schedulers and terminals send SIGTERM or Ctrl-C to a whole process group. The parent still needs its trainer then, to
save a checkpoint, so a child starts with those signals blocked. In return the child must call `die_with_parent`, or it
could be left holding a GPU.
"""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import IO

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)

_PARENT_PID_VARIABLE = "MILEPOST_PARENT_PID"
_PR_SET_PDEATHSIG = 1  # From <linux/prctl.h>.


def spawn(
    module: str, descriptor: int, environment: Mapping[str, str], output: IO[bytes] | int, also: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    """Runs `python -m module descriptor`. The child inherits that file descriptor, and those in `also`.

    It stays in our process group, so a SIGKILL to the group ends it too.
    """
    # A blocked signal stays blocked across exec, so there is no moment at which one could kill the child.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        return subprocess.Popen(
            # Without -P, a tokenize.py in the user's folder would be imported in place of Python's own.
            [sys.executable, "-P", "-m", module, str(descriptor)],
            pass_fds=[descriptor, *also],
            env={**os.environ, **environment, _PARENT_PID_VARIABLE: str(os.getpid())},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def die_with_parent() -> None:
    """Has Linux kill this child when its parent dies, even if the child is stopped or stuck in a driver."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # The parent may have died before the request above took effect.
    if os.getppid() != int(os.environ.pop(_PARENT_PID_VARIABLE)):
        os._exit(1)

"""Child processes that ignore warnings meant for their parent, and never outlive it."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import IO

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)

_PARENT = "MILEPOST_PARENT_PID"
_PR_SET_PDEATHSIG = 1


def spawn(
    module: str, descriptor: int, environment: Mapping[str, str], output: IO[bytes] | int, also: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    """Runs `module` with `descriptor` as its argument. It stays in our process group, so a SIGKILL to that ends it."""
    # A blocked signal stays blocked across exec, so there is no moment at which a warning could kill the child.
    unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        return subprocess.Popen(
            # Without -P, a tokenize.py in the user's folder would be imported in place of Python's own.
            [sys.executable, "-P", "-m", module, str(descriptor)],
            pass_fds=[descriptor, *also],
            env={**os.environ, **environment, _PARENT: str(os.getpid())},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)


def die_with_parent() -> None:
    """The child calls this. On Linux it works even when the child is stuck in a driver or stopped."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(os.environ.pop(_PARENT)):
        os._exit(1)

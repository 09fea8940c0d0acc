"""Starts one machine's ranks through torchrun, keeping the exit code and the signals that torchrun would lose.

A supervisor needs the exit code to know whether to start the run again, and the ranks need time after a signal to
commit. So torchrun is run in a thread of this process, which handles both itself.
"""

import signal
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ..core.errors import EXIT_RUN_AGAIN, BadInputError


def torchrun(arguments: Sequence[str]) -> int:
    """Takes torchrun's options, then a command of Milepost's. Returns the exit code of this machine's first rank."""
    import psutil
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from ..core.processes import STOP_SIGNALS

    options = run.parse_args(list(arguments))
    if options.training_script not in ("train", "plan"):
        raise BadInputError(
            f"{options.training_script} is not a command that runs on several machines.",
            "Give torchrun's options, then `train` or `plan`: milepost torchrun --nnodes 2 ... train RUN",
        )
    options.training_script_args[:0] = ["-P", "-m", "milepost.cli.main", options.training_script]
    options.training_script = sys.executable
    options.no_python = True
    signalled = False

    def pass_on(number: int, _frame: object) -> None:
        nonlocal signalled
        signalled = True
        ranks = psutil.Process().children()
        if not ranks:
            raise KeyboardInterrupt  # It is still waiting for the other machines.
        for rank in ranks:
            with suppress(psutil.NoSuchProcess):
                rank.send_signal(number)

    previous = {number: signal.signal(number, pass_on) for number in STOP_SIGNALS}
    try:
        # Off the main thread torchrun leaves signals alone. It would give a rank only 30 s for its upload.
        ThreadPoolExecutor(1).submit(run.run, options).result()
    except ChildFailedError as error:
        code = error.failures[min(error.failures)].exitcode
        if code > 0:
            return code
        return EXIT_RUN_AGAIN if signalled else 1  # The rank was ended by a signal.
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    return 0

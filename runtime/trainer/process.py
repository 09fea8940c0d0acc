"""The trainer's entry point. It answers commands on the socket that it is given, until that closes.

Each rank is one such process. The first receives every command and broadcasts it, so that all ranks do the same things
in the same order. Under a launcher the later ranks have no socket, and run `follow` in place of `main`.
"""

import gc
import logging
import os
import queue
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import Connection

from ...core.errors import EXIT_RUN_AGAIN, KernelError, MilepostError, TrainerError
from ...core.preemption import watching_for_preemption
from ...core.processes import STOP_SIGNALS, die_with_parent
from .faults import trainer_error
from .launchers import is_follower, launcher_variables
from .protocol import Command, Fit, Halt, Load, Note, Quit, Reply

log = logging.getLogger("milepost.trainer")


def main() -> None:
    die_with_parent()
    connection = Connection(int(sys.argv[1]))
    sending = threading.Lock()
    halted = threading.Event()
    commands: queue.SimpleQueue[Command | Quit] = queue.SimpleQueue()

    def send(message: object) -> None:
        with sending:
            connection.send(message)

    def listen() -> None:
        try:
            while True:
                message = connection.recv()
                if isinstance(message, Halt):
                    halted.set()  # This must reach the command that is under way.
                    continue
                if isinstance(message, Load):
                    halted.clear()  # A run goes on after a divergence. If it must still halt, it is told so again.
                commands.put(message)
        finally:
            os._exit(0)

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if os.environ["RANK"] == "0":
                send(Note(record.levelno, record.getMessage()))

    logging.getLogger("milepost").addHandler(Forward())
    logging.getLogger("milepost").setLevel(logging.INFO)
    threading.Thread(target=listen, daemon=True).start()
    serve(commands.get, send, halted)
    os._exit(0)


def follow() -> None:
    """Is the trainer of one of a launcher's later ranks, until the first says that it is over."""

    def send(message: object) -> None:
        if not isinstance(message, Reply) or not isinstance(message.value, MilepostError):
            return
        error = message.value
        if (
            error.exit_code == EXIT_RUN_AGAIN
        ):  # srun exits with the largest code, and only the first rank may ask again.
            error = TrainerError(error.cause, error.remedy)
        if threading.current_thread() is threading.main_thread():
            raise error
        log.error("Error: %s", error)
        os._exit(error.exit_code)  # The main thread may be waiting in a collective.

    os.environ |= launcher_variables()
    halted = threading.Event()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: halted.set())
    serve(Quit, send, halted)


def serve(receive: Callable[[], Command | Quit], send: Callable[[object], None], halted: threading.Event) -> None:
    """The first rank receives each command and passes it on. The others reply only with an error that ends them."""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # DDP advises against a setting that exact resume needs
    gc.disable()  # torch's import makes a great many objects and no garbage, and searching them is a sixth of its time
    from .rendezvous import join, require_one_target  # This takes seconds, and the parent may die meanwhile.
    from .worker import Worker

    gc.freeze()
    gc.enable()

    distributed, rank_messages = join()
    rank_messages.watch(lambda error: send(Reply(error)))
    is_first = distributed.rank == 0
    worker = Worker(send if is_first else lambda _: None, distributed, halted)
    watching = ExitStack()
    while True:
        try:
            # What the other ranks pass to a broadcast is ignored.
            command = distributed.broadcast(receive() if is_first else Quit())
            if isinstance(command, Quit):
                rank_messages.close()
                watching.close()
                return
            if isinstance(command, Load | Fit):
                require_one_target(distributed)
            if isinstance(command, Load) and is_follower() and os.environ["LOCAL_RANK"] == "0":
                watching.close()  # The session asks for the first machine, and one rank for each of the others.
                watching.enter_context(watching_for_preemption(command.config.hardware.preemption_notice, halted.set))
            result = worker.handle(command)
        except Exception as error:
            result = trainer_error(error)
            if not result.on_every_rank:
                where = "" if is_first else f"On rank {distributed.rank}, on {socket.gethostname()}: "
                located = type(result)(where + result.cause, result.remedy)
                if isinstance(result, KernelError) and isinstance(located, KernelError):
                    located.machine = result.machine
                first_error = rank_messages.post(located)
                send(Reply(first_error))
                continue
        if is_first:
            send(Reply(result))


if __name__ == "__main__":
    main()

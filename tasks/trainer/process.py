"""The trainer's entry point. It answers commands on the socket that it is given, until that closes."""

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

from ...core.children import STOP_SIGNALS, die_with_parent
from ...core.errors import RUN_AGAIN, MilepostError, TrainerError
from ...core.notices import watching_for
from .faults import trainer_error
from .launchers import is_follower, launcher_variables
from .protocol import Command, Fit, Halt, Load, Note, Quit, Reply

log = logging.getLogger("milepost.trainer")


def main() -> None:
    die_with_parent()
    connection, sending, halted = Connection(int(sys.argv[1])), threading.Lock(), threading.Event()
    commands: queue.SimpleQueue[Command | Quit] = queue.SimpleQueue()

    def send(message: object) -> None:
        with sending:
            connection.send(message)

    def listen() -> None:
        try:
            while True:
                message = connection.recv()
                halted.set() if isinstance(message, Halt) else commands.put(message)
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
        if isinstance(message, Reply) and isinstance(error := message.value, MilepostError):
            if error.exit_code == RUN_AGAIN:  # srun exits with the largest code, and only the first rank may ask again.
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

    distributed, noticeboard = join()
    noticeboard.watch(lambda error: send(Reply(error)))
    worker = Worker(send if distributed.rank == 0 else lambda _: None, distributed, halted)
    watching = ExitStack()
    while True:
        try:
            if isinstance(command := distributed.broadcast(receive() if distributed.rank == 0 else Quit()), Quit):
                noticeboard.close()
                return watching.close()
            if isinstance(command, Load | Fit):
                require_one_target(distributed)
            if isinstance(command, Load) and is_follower() and os.environ["LOCAL_RANK"] == "0":
                watching.close()  # The session asks for the first machine, and one rank for each of the others.
                watching.enter_context(watching_for(command.config.hardware.preemption_notice, halted.set))
            result = worker.handle(command)
        except Exception as error:
            if not (result := trainer_error(error)).on_every_rank:
                where = f"On rank {distributed.rank}, on {socket.gethostname()}: " * bool(distributed.rank)
                send(Reply(noticeboard.post(type(result)(where + result.cause, result.remedy))))
                continue
        if distributed.rank == 0:
            send(Reply(result))


if __name__ == "__main__":
    main()

"""The trainer's entry point. It answers commands on the socket that it is given, until that closes."""

import gc
import logging
import os
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

from ...core.children import STOP_SIGNALS, die_with_parent
from ...core.errors import MilepostError, OutOfMemoryError, TrainerError, is_out_of_memory
from .protocol import SHARED_ERRORS, Command, Halt, Note, Quit, Reply
from .ranks import LISTENER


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
    """Is the trainer of one of torchrun's later ranks, until the first says that it is over."""

    def send(message: object) -> None:
        if isinstance(message, Reply) and isinstance(message.value, MilepostError):
            raise message.value

    halted = threading.Event()
    for warning in STOP_SIGNALS:
        signal.signal(warning, lambda *_: halted.set())
    serve(Quit, send, halted)


def serve(receive: Callable[[], Command | Quit], send: Callable[[object], None], halted: threading.Event) -> None:
    """The first process receives each command and passes it on. The others reply only with an error of their own."""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # DDP advises against a setting that exact resume needs
    gc.disable()  # torch's import makes a great many objects and no garbage, and searching them is a sixth of its time
    from ...model.training.distributed import Distributed  # This takes seconds, and the parent may die meanwhile.
    from .worker import Worker

    gc.freeze()
    gc.enable()
    distributed = Distributed.join(os.environ.get(LISTENER))
    worker = Worker(send if distributed.rank == 0 else lambda _: None, distributed, halted)
    while True:
        try:
            if isinstance(command := distributed.broadcast(receive() if distributed.rank == 0 else Quit()), Quit):
                return
            result = worker.handle(command)
        except Exception as error:
            result = _expected(error)
        if distributed.rank == 0 or (isinstance(result, MilepostError) and not isinstance(result, SHARED_ERRORS)):
            send(Reply(result))


def _expected(error: Exception) -> MilepostError:
    if isinstance(error, MilepostError):
        return error
    if is_out_of_memory(error):
        return OutOfMemoryError(
            f"The trainer ran out of memory: {str(error).partition('. ')[0]}",
            "Lower hardware.micro_batch_rows or train.seq_len, or use a machine with more memory.",
        )
    return TrainerError(
        f"The trainer failed:\n{''.join(traceback.format_exception(error, limit=-8)).rstrip()}",
        "Run again to continue from the latest commit.",
    )


if __name__ == "__main__":
    main()
